"""Settings for every test. Nothing here imports torch as it loads, since a simulated GPU has to be installed first."""

import gc
import os
import tempfile

import pytest

from tests.simulated_gpu import pytest_plugin

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["KINETO_LOG_LEVEL"] = "6"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
os.environ["OPTFORGE_CACHE"] = tempfile.mkdtemp(prefix="optforge-test-cache-")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(pluginmanager):
    pluginmanager.register(pytest_plugin)


def pytest_collection_finish():
    gc.freeze()  # a collection over all the imported modules takes half a second


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Every launch of the session then finds these imported."""
    import torch

    from optforge.runtime.launcher import start_server

    # Beside a GPU, importing transformers or DeepSpeed starts CUDA, which a forked process cannot use.
    if not torch.cuda.is_available():
        own = ["parallel.data.zero.preload", "parallel.pipeline.stages", "tasks.train", "launch.run_rank"]
        start_server([*(f"optforge.{name}" for name in own), "transformers.modeling_utils", "tests.helpers"])


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """On a machine with a GPU, the CPU tests still test the CPU."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def two_gpus():
    """For a test that launches two ranks. NCCL takes only one rank on a GPU."""
    from tests.helpers import gpu_ranks

    if gpu_ranks() < 2:
        pytest.skip("needs two GPUs")
