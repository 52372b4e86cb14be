"""Precision, attention, waits, memory and whole jobs on one GPU."""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optforge
from optforge.models.lstm import LstmLanguageModel
from optforge.runtime.devices import machine_of
from optforge.runtime.trees import map_tensors
from optforge.tracing.as_cuda import attention_kernels
from optforge.tracing.layers import Skeleton
from tests.helpers import (
    SMALL,
    Training,
    adamw,
    attention_kernels_used,
    good_job,
    never_waiting,
    rank,
    sgd,
    share,
    small_gpt,
    token_batches,
    token_loss,
    with_cudnn_attention,
)
from tests.kernel_checks import values_only_for_kernel_checks
from tests.simulated_gpu import GPUS, installed_gpu
from tests.techniques import test_masks as masks
from tests.tracing.test_cuda_kernels import Grouped

pytestmark = pytest.mark.cuda
DDP_TIMED_STEPS = 10  # torch's DDP times its first steps for its own log, and waits for those timers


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
    with on_gpu().start(f"attention={kernel}", "precision=bf16") as run, attention_kernels_used() as used:
        run.step(*token_batches()[0])
    assert set(used) == {kernel}


@pytest.mark.gpus(*GPUS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "key_heads"), [(torch.bfloat16, 4), (torch.bfloat16, 2), (torch.float32, 4)], ids=str
)
def test_the_estimator_knows_which_kernel_cuda_picks(dtype, key_heads, masked):
    query, key = (
        torch.ones(2, heads, 128, 64, dtype=dtype, device="cuda").requires_grad_() for heads in (4, key_heads)
    )
    mask = torch.ones(2, 1, 128, 128, dtype=torch.bool, device="cuda") if masked else None
    expected = attention_kernels(torch.cuda.get_device_capability(), query, key, key, mask, not masked)[0]
    with with_cudnn_attention(), attention_kernels_used() as used:
        F.scaled_dot_product_attention(query, key, key, mask, is_causal=not masked, enable_gqa=key_heads < 4)
    assert used == [expected]


def test_a_pipeline_counts_the_flops_of_grouped_queries():
    skeleton = Skeleton(nn.Sequential(Grouped()), {}, machine_of(torch.device("cuda")))
    trace = skeleton.trace(["0"], torch.ones(3, 8, 16, 64, device="cuda"), contextlib.nullcontext())
    assert trace.calls[0].flops == 4 * 3 * 8 * 16 * 16 * 64


def assert_steady_steps_never_wait(model, batch_on, *overrides):
    """`model` is "gpt", or the name of what a batch for Llama holds beside its tokens."""
    rows = []
    settings = {"optimizer": adamw, "options": {"logger": SimpleNamespace(log=lambda row, **_: rows.append(row))}}
    case = on_gpu(**settings) if model == "gpt" else masks.training("llama", model, device="cuda", **settings)
    with case.start("micro_batch=5", "clip_norm=1", *overrides) as run:
        batch = map_tensors(lambda t: t.contiguous().pin_memory().to(batch_on), share(case.batches()[0]))
        first_steps = DDP_TIMED_STEPS + 1 if run.applied["backend"] == "ddp" else 4
        results = [run.step(*batch) for _ in range(first_steps)]
        with never_waiting():
            results += [run.step(*batch) for _ in range(8)]  # one of them logs
    assert [row["loss"] for row in rows] == ([] if rank() else [result.loss.item() for result in results])


@pytest.mark.parametrize(
    ("model", "precision", "batch_on"),
    [
        ("gpt", "fp32", "cpu"),
        ("gpt", "bf16", "cuda"),
        ("padded", "bf16", "cuda"),
        *(
            pytest.param(model, "bf16", batch_on, marks=pytest.mark.thorough)
            for model, batch_on in itertools.product(["none", "ones", "packed"], ["cpu", "cuda"])
        ),
        pytest.param("padded", "bf16", "cpu", marks=pytest.mark.thorough),
    ],
)
def test_a_steady_step_never_waits_for_the_gpu(model, precision, batch_on):
    assert_steady_steps_never_wait(model, batch_on, f"precision={precision}")


def lstm():
    return on_gpu(model=lambda: LstmLanguageModel(67, 2, 32, 0.0))


@pytest.mark.real_gpu("only cuDNN flattens the weights of an LSTM")
def test_an_lstm_that_optforge_moves_to_the_gpu_is_flattened():
    model = lstm().model()
    with optforge.apply_recipe(model, sgd, optforge.load_recipe(), loss_fn=token_loss, device="cuda") as run:
        losses = [run.step(*token_batches()[0]).loss.item() for _ in range(3)]
        assert len({weight.untyped_storage().data_ptr() for weight in model.blocks[0].lstm.parameters()}) == 1
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.real_gpu("it measures the rounding of cuDNN's kernels")
@pytest.mark.parametrize("layer", ["convolution", "lstm"])
def test_fp32_runs_cudnn_without_tf32(layer):
    """TF32 is off by about 3e-4, and fp32 by 1e-6. The second assertion shows that this size does get TF32."""

    def gradient(precision):
        torch.manual_seed(0)
        model = nn.Conv2d(64, 64, 3) if layer == "convolution" else nn.LSTM(256, 256)
        inputs = torch.randn(16, 64, 16, 16) if layer == "convolution" else torch.randn(4, 64, 256)
        before = next(model.parameters()).detach().double()
        if precision == "fp64":
            loss_fn(model.double()(inputs.double()), None).backward()
            return next(model.parameters()).grad
        optimizer, recipe = torch.optim.SGD(model.parameters(), 1e3), optforge.load_recipe(f"precision={precision}")
        with optforge.apply_recipe(model, optimizer, recipe, loss_fn=loss_fn, device="cuda") as run:
            run.step(inputs, torch.zeros(len(inputs)))
        return (before - next(model.parameters()).detach().cpu()) / 1e3

    def loss_fn(output, _):
        return (output if layer == "convolution" else output[0]).square().mean()

    exact = gradient("fp64")
    assert (gradient("fp32") - exact).norm() < 2e-5 * exact.norm()
    assert (gradient("tf32") - exact).norm() > 2e-5 * exact.norm()


@contextlib.contextmanager
def memory_limited_to(limit_bytes):
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def room_for_only(nbytes):
    """The garbage of earlier tests, and the gaps between their tensors, would be room beyond the limit."""
    gc.collect()
    torch.cuda.empty_cache()
    reserved, fillers = torch.cuda.memory_reserved(), []
    while torch.cuda.memory_reserved() == reserved:
        fillers.append(torch.empty(2**21, dtype=torch.uint8, device="cuda"))
    fillers.pop()
    torch.cuda.empty_cache()
    with memory_limited_to(torch.cuda.memory_reserved() + nbytes):
        yield


def test_a_short_last_batch_fits_beside_a_graph_that_fills_the_gpu():
    batches = [*token_batches(4, 32, 1024), *token_batches(1, 31, 1024)]
    training = on_gpu(model=lambda: small_gpt(context=1024, width=512), batches=lambda: batches)
    with values_only_for_kernel_checks(), training.start("cuda_graphs=step") as run:
        for batch in batches[:-1]:
            run.step(*batch)
        assert run.applied["captured_graphs"] == 1
        torch.cuda.empty_cache()
        with memory_limited_to(1.4 * torch.cuda.memory_reserved()):
            losses = [run.step(*batches[-1]).loss, run.evaluate(batches[:1]).loss]
        assert run.applied["captured_graphs"] == 0
    if not installed_gpu():  # the simulated GPU has computed no values
        assert all(loss.isfinite() for loss in losses)


def test_track_memory():
    with optforge.track_memory() as memory:
        before = memory.allocated_bytes
        torch.ones(2**24, device="cuda").add_(1)
    assert memory.peak_reserved_bytes >= memory.peak_bytes >= before + 2**26 > memory.allocated_bytes


def test_train_and_bench_jobs(tmp_path):
    settings = (*SMALL, "precision=bf16", "cuda_graphs=step")
    trained = good_job(tmp_path, *settings, "steps=20", "optimizer.lr=0.02", "profile=true")
    assert trained["applied"]["replays"] == 18
    assert trained["metrics"]["val_loss"] < trained["metrics"]["losses"][0] - 1
    sizes = "bench.train_batches=[2]", "bench.decode_batches=[12]", "bench.new_tokens=4", "bench.repeats=2"
    benched = good_job(tmp_path, *settings, "task=bench", *sizes)["metrics"]
    assert benched["peak_reserved_bytes"] >= benched["peak_memory_bytes"] > 0 < benched["decode_tokens_per_s"]["12"]


@pytest.mark.parametrize("graphs", ["none", "step"])
def test_a_resumed_job_follows_the_unbroken_one(tmp_path, graphs):
    settings = (*SMALL, "steps=10", "model.dropout=0.1", "attention=math", f"cuda_graphs={graphs}")
    whole = good_job(tmp_path / "whole", *settings, "save.every=5")["metrics"]["losses"]
    resumed = good_job(tmp_path, *settings, f"resume={tmp_path}/whole/checkpoints/step-00000005")
    assert resumed["metrics"]["losses"] == pytest.approx(whole, rel=1e-5)


def test_auto_halves_when_the_gpu_is_fuller_than_it_should_be():
    training = on_gpu(batches=lambda: token_batches(2, 64, 128), model=lambda: small_gpt(context=128, width=64))
    expected = training.plain()
    with room_for_only(80 * 2**20), pytest.warns(UserWarning, match="out of memory"):
        outcome = training.under("micro_batch=auto", "fusion.unpad=false")
    outcome.assert_equals(expected)
