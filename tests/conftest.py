import gc
import os
import re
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

from optforge.runtime.launcher import start_server

# Further variants of tests that run in any case. CI leaves them out, to stay within its time.
THOROUGH = re.compile(
    "|".join(
        [
            r"compiled_and_checkpointed_blocks_match-(zero2|ddp)|compiled_mixed_precision-zero3|whole_model_scope-zero3",
            r"own_loss_in_both_loops-(llama-full|gpt2-zero3|t5-full)|passes_verify-.*-ddp",
            r"sgd_matches-.*-(null-0.1|3-None)|mixed_precision_is_autocast_on_fp32_masters-(hybrid|zero3_offload)",
            r"gathered_weights_or_a_copy-full default|read_nothing-grad_op|part_ways_late.*zero3",
            r"checkpointing_matches-(ddp|zero2)-(half|selective)",
            r"a_resumed_run_is_bit_identical-(grad_op|hybrid|zero1|zero2_offload)",
            r"compiled_blocks_match-1f1b|a_tied_gpt_matches-(gpipe|interleaved)-sgd",
            r"kills_at_random_moments\[zero2|installed_outside_the_checkout\[git|no_secret_is_written\[typed",
            r"restarts_from_the_last_checkpoint\[raise|the_command_line_narrows_a_named_sweep",
        ]
    )
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    gc.freeze()  # a collection over all the imported modules takes half a second
    for item in items:
        if THOROUGH.search(item.name):
            item.add_marker(pytest.mark.thorough)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Every launch of the session then finds these imported."""
    if not torch.cuda.is_available():
        own = ["backends.zero_preload", "backends.pipeline.backend", "tasks.train", "tasks.rank"]
        start_server([*(f"optforge.{name}" for name in own), "transformers.modeling_utils", "tests.helpers"])


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """On a machine with a GPU, the CPU tests still test the CPU."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
