"""The recipe groups on a GPU. scripts/gpu_check runs these."""

import pytest
import torch
from torch.profiler import profile

import optforge
from optforge.analysis.estimate.estimator import Estimator
from optforge.analysis.measure import measure
from optforge.runtime.launcher import launch
from optforge.runtime.world import launched_ranks
from tests.helpers import SHARDINGS, Training, adamw, good_job, small_gpt, token_batches
from tests.test_estimate import workload

pytestmark = pytest.mark.cuda


def on_gpu(**changes):
    return Training(**{"model": lambda: small_gpt(width=64), "device": "cuda", **changes})


@pytest.mark.parametrize(
    ("precision", "allowed"), [("tf32", 0.005), ("bf16", 0.03), ("fp16", 0.005), ("bf16_true", 0.3)]
)
def test_each_precision_is_close_to_fp32_and_not_equal(precision, allowed):
    training = on_gpu()
    outcome = training.under(f"precision={precision}", "micro_batch=3")
    assert 1e-5 < outcome.update_error(training.plain(), training.start_weights()) < allowed
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("kernel", ["flash", "cudnn", "efficient", "math"])
def test_attention_picks_the_kernel(kernel):
    with on_gpu().start(f"attention={kernel}", "precision=bf16") as run, profile() as recorded:
        run.step(*token_batches()[0])
    names = [event.key for event in recorded.key_averages() if "::_scaled_dot_product" in event.key]
    assert names and all(kernel in name for name in names)


@pytest.mark.parametrize("labels_on", ["cpu", "cuda"])
def test_a_step_never_waits_for_the_gpu(labels_on):
    batch = [part.contiguous().pin_memory().to(labels_on) for part in token_batches()[0]]
    with on_gpu(optimizer=adamw).start("precision=bf16", "micro_batch=3", "clip_norm=1") as run:
        run.step(*batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = run.step(*batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert result.loss.isfinite()


def _every_sharding():
    for sharding in SHARDINGS:
        on_gpu(optimizer=adamw).check(f"sharding={sharding}", "micro_batch=3", clip=0.1)
    return torch.distributed.get_backend_config()


def test_every_sharding_over_nccl():
    assert all("nccl" in config for config in launch(min(2, torch.cuda.device_count()), _every_sharding))


def test_track_memory():
    with optforge.track_memory() as memory:
        before = memory.allocated_bytes
        torch.ones(2**24, device="cuda").add_(1)
    assert memory.peak_reserved_bytes >= memory.peak_bytes >= before + 2**26 > memory.allocated_bytes


def test_train_and_bench_jobs(tmp_path):
    trained = good_job(tmp_path, "precision=bf16", "cuda_graphs=step", "profile=true")
    assert trained["applied"]["replays"] == 48 and trained["metrics"]["val_loss"] < 4
    benched = good_job(tmp_path, "task=bench", "precision=bf16", "cuda_graphs=step")["metrics"]
    assert benched["peak_reserved_bytes"] >= benched["peak_memory_bytes"] > 0 < benched["decode_tokens_per_s"]["12"]


@pytest.mark.parametrize("graphs", ["none", "step"])
def test_a_resumed_job_follows_the_unbroken_one(tmp_path, graphs):
    settings = ("steps=10", "model.dropout=0.1", "attention=math", f"cuda_graphs={graphs}")
    whole = good_job(tmp_path / "whole", *settings, "save.every=5")["metrics"]["losses"]
    resumed = good_job(tmp_path, *settings, f"resume={tmp_path}/whole/checkpoints/step-00000005")
    assert resumed["metrics"]["losses"] == pytest.approx(whole, rel=1e-5)


def _pipelines_and_compression():
    ranks = launched_ranks()
    training = on_gpu(optimizer=adamw)
    for schedule in ("gpipe", "1f1b", "interleaved", "zero_bubble") if ranks > 1 else ():
        training.check(f"pipeline={schedule}", "micro_batch=2", clip=0.1)
    for sharding in ("ddp", "full"):
        outcome = on_gpu().under(f"sharding={sharding}", "sharding.compression=bf16")
        assert outcome.update_error(on_gpu().plain(), training.start_weights()) < 0.01


def test_compression_and_with_two_gpus_pipelines():
    launch(min(2, torch.cuda.device_count()), _pipelines_and_compression)


@pytest.mark.parametrize("overrides", ["fusion=none", "precision=bf16 checkpointing=selective micro_batch=3"])
def test_an_estimate_has_the_peak_of_a_real_step(overrides):
    work, recipe = workload(16, 1024, width=1024, heads=16), optforge.load_recipe(*overrides.split())
    real = measure(work, recipe, 1, torch.device("cuda"))
    found = Estimator(work, "local", "measured").estimate(recipe, 1)
    assert found.peak_active_bytes == pytest.approx(real.peak_active_bytes, rel=0.03)
    assert found.peak_reserved_bytes == pytest.approx(real.peak_reserved_bytes, rel=0.1)


def test_auto_halves_when_the_gpu_is_fuller_than_it_should_be():
    training = on_gpu(model=lambda: small_gpt(context=1024, width=512), batches=lambda: token_batches(2, 64, 1024))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(UserWarning, match="ran out of memory"):
            outcome = training.under("micro_batch=auto")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    outcome.assert_equals(training.plain())
