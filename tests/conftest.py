import gc
import os
import tempfile

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", KINETO_LOG_LEVEL="6", TOKENIZERS_PARALLELISM="false"
)
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
os.environ["OPTFORGE_CACHE"] = tempfile.mkdtemp(prefix="optforge-test-cache-")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from optforge.launch.launcher import start_server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    gc.freeze()  # a collection over all the imported modules takes half a second
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Every launch of the session then finds these imported."""
    if not torch.cuda.is_available():
        own = ["parallel.zero_preload", "parallel.pipeline.stages", "tasks.train", "dispatch.run_rank"]
        start_server([*(f"optforge.{name}" for name in own), "transformers.modeling_utils", "tests.helpers"])


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """On a machine with a GPU, the CPU tests still test the CPU."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
