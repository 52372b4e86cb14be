"""The back ends over NCCL: on one rank, or on two where there are two GPUs. scripts/gpu_check runs these."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from optforge.launch.launcher import launch
from optforge.runtime import private
from optforge.techniques.precision.casting import without_cudnn_tf32
from optforge.training.run import trainer_of
from tests.cuda.test_cuda import assert_steady_steps_never_wait, lstm, on_gpu
from tests.helpers import SHARDINGS, adamw, share, token_batches

pytestmark = pytest.mark.cuda


def on_ranks(function, *arguments):
    return launch(min(2, torch.cuda.device_count()), function, *arguments)


def needs_two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def _matches(sharding):
    on_gpu(optimizer=adamw).check(f"sharding={sharding}", "micro_batch=3", clip=0.1)
    assert "nccl" in dist.get_backend_config()
    assert private.timeout_of(dist.group.WORLD, torch.device("cuda")) == timedelta(minutes=10)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_each_sharding_matches_the_plain_loop(sharding):
    on_ranks(_matches, sharding)


def _gathers_in_half(sharding):
    training = on_gpu()
    for gather, dtype in (("auto", torch.bfloat16), ("fp32", torch.float32)):
        overrides, seen = (f"sharding={sharding}", "precision=bf16", f"sharding.gather={gather}"), set()
        with training.start(*overrides) as run:
            layer = next(module for module in run.model.h[0].modules() if isinstance(module, torch.nn.Linear))
            layer.register_forward_pre_hook(lambda module, _, seen=seen: seen.add(module.weight.dtype))
            run.step(*share(token_batches()[0]))
            assert seen == {dtype} and {weight.dtype for weight in run.state_dict().values()} == {torch.float32}
        outcome = training.under(*overrides, "micro_batch=3")
        assert outcome.update_error(training.plain(), training.start_weights()) < 0.03


@pytest.mark.parametrize("sharding", ["full", "zero3"])
def test_weights_are_gathered_in_half_precision(sharding):
    on_ranks(_gathers_in_half, sharding)


def _lstm_learns(sharding):
    training = lstm()
    with without_cudnn_tf32():
        plain = training.plain()
    training.under(f"sharding={sharding}").assert_equals(plain)
    assert training.under(f"sharding={sharding}", "precision=bf16").update_error(plain, training.start_weights()) < 0.05


@pytest.mark.parametrize("sharding", ["full", "zero2", "zero3"])
def test_an_lstm_learns(sharding):
    on_ranks(_lstm_learns, sharding)


@pytest.mark.parametrize("sharding", ["ddp", "full"])
@pytest.mark.parametrize(("model", "precision"), [("gpt", "fp32"), ("gpt", "bf16"), ("padded", "bf16")])
def test_a_steady_step_never_waits_for_the_gpu(model, precision, sharding):
    on_ranks(assert_steady_steps_never_wait, model, "cpu", f"sharding={sharding}", f"precision={precision}")


def _zero_overlaps_on(device):
    with on_gpu(device=device).start("sharding=zero2") as run:
        engine = trainer_of(run).backend.engine
        assert run.step(*share(token_batches()[0])).loss.isfinite()
        assert engine.optimizer.overlap_comm and torch.device(engine.device) == run.device == torch.device(device)


@pytest.mark.parametrize("index", [0, 1])
def test_zero_overlaps_and_takes_the_runs_device(index):
    if index:
        needs_two_gpus()
    launch(1, _zero_overlaps_on, f"cuda:{index}")


def _compresses(sharding):
    outcome = on_gpu().under(f"sharding={sharding}", "sharding.compression=bf16")
    assert outcome.update_error(on_gpu().plain(), on_gpu().start_weights()) < 0.01


@pytest.mark.parametrize("sharding", ["ddp", "full"])
def test_compression(sharding):
    on_ranks(_compresses, sharding)


def _pipeline_matches(schedule):
    on_gpu(optimizer=adamw).check(f"pipeline={schedule}", "micro_batch=2", clip=0.1)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero_bubble"])
def test_pipelines(schedule):
    needs_two_gpus()
    on_ranks(_pipeline_matches, schedule)


_LEAVES = """
import sys, torch
from optforge.runtime.world import World
world = World(torch.device("cuda", 0))
torch.distributed.all_reduce(torch.ones(1, device=world.device))
"""


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("sys.exit(3)", 3), ("raise KeyError", 1)])
def test_a_script_exits_with_its_own_code_and_no_complaint(ending, code):
    done = subprocess.run(
        [sys.executable, "-c", _LEAVES + ending],
        env={**os.environ, "TORCH_CPP_LOG_LEVEL": "WARNING"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == code, done.stderr
    assert not any(words in done.stderr for words in ("destroy_process_group", "atexit", "Timeout")), done.stderr
