"""The split of a step on a GPU, and what a training says when the GPU has run out of memory."""

import shlex

import pytest
import torch

from optforge.jobs.step_split import split_step
from optforge.jobs.step_timer import StepTimer
from tests.cuda.test_cuda import DDP_TIMED_STEPS, room_for_only
from tests.helpers import OnRanks, Training, good_job, job, never_waiting, rank, share
from tests.planted import DATA, MODEL
from tests.simulated_gpu import installed_gpu, observing

pytestmark = pytest.mark.cuda
SHORT = ("steps=9", "seq_len=8", "batch_size=4", "save.final=false", "precision=bf16")
on_two_gpus = OnRanks(2, "cuda", usual_warnings=("deepspeed",), thorough_values=("ddp", "full", "zero2"))


def timed_steps(run, batches, is_timed=True):
    """Takes the steps as a job does. Returns the timer, and what the last step has sent to other ranks."""
    rows = []
    log = run.make_step_log(rows.append, every=1)
    timer = StepTimer(run, rows, first_steady_step=4 if is_timed else 100)

    def step(number, batch):
        with timer.step(number):
            log.start()
            with timer.taking_batch():
                batch = [tensor.contiguous().pin_memory() for tensor in share(batch, run)]
            log.finish(run.step(*batch))

    for number, batch in enumerate(batches, 1):
        step(number, batch)
    sent = []
    if installed_gpu():
        with observing(lambda call: sent.extend(event for event in call.events if event.startswith("collective"))):
            step(len(batches) + 1, batches[0])
    if not run.backend.target.recipe.sharding.zero_stage:  # DeepSpeed itself waits.
        with never_waiting():
            step(len(batches) + 2, batches[0])
    log.flush()
    return timer, sent


@on_two_gpus.case(["ddp", "full", "zero2"])
def timing_adds_no_wait_and_no_collective_and_sees_the_waits(sharding):
    training = Training(device=f"cuda:{rank()}")
    with training.start(f"sharding={sharding}", managed=True) as run:
        for _ in range(DDP_TIMED_STEPS):
            run.step(*share(training.batches()[0], run))
        _, sent_untimed = timed_steps(run, training.batches(), is_timed=False)
        timer, sent = timed_steps(run, training.batches())
    assert sent == sent_untimed and (sent or not installed_gpu())
    assert all(0 < step.waiting < step.total for step in timer.times().steps)


test_on_two_gpus = pytest.mark.usefixtures("two_gpus")(on_two_gpus.as_test())


@pytest.mark.simulated_only
def test_a_gpu_that_is_behind_the_host_never_waits_for_it(monkeypatch):
    class Pending:
        def query(self):
            return False

    monkeypatch.setattr(torch.cuda.Stream, "record_event", lambda self: Pending())
    training = Training(device="cuda")
    with training.start(managed=True) as run:
        timer, _ = timed_steps(run, training.batches())
    step = split_step([timer.times()], on_gpu=True).mean
    assert step.host == 0 < step.compute


def test_a_tiny_model_is_bound_by_the_host_and_is_told_to_take_a_graph(tmp_path):
    results = good_job(tmp_path, *MODEL, *DATA, *SHORT, "data.workers=0")
    assert results["bottleneck"]["bound"] == "host"
    assert results["bottleneck"]["override"] == "cuda_graphs=step"


@pytest.mark.thorough
def test_a_slow_data_set_outruns_the_default_workers(tmp_path):
    results = good_job(tmp_path, *MODEL, *DATA, *SHORT, "steps=16", "+data.sleep_ms=200")
    assert results["bottleneck"]["bound"] == "data"
    assert int(results["bottleneck"]["override"].removeprefix("data.workers=")) > 2


def test_out_of_memory_gives_the_sizes_and_a_command_that_fits(tmp_path):
    too_large = ("steps=1", "seq_len=128", "batch_size=64", "model.layers=4", "model.width=64", "eval_batches=0")
    with room_for_only(160 * 2**20):
        failed = job(tmp_path / "failed", *too_large, "data=synthetic", "save.final=false")
        assert failed["status"] == "out_of_memory"
        for part in ("when it asked for", "activations", "parameters", "This fits"):
            assert part in failed["reason"]
        _python, _flag, _module, *arguments = shlex.split(failed["reason"].splitlines()[-1])
        good_job(tmp_path / "advised", *arguments)
