"""Padded and packed batches on a GPU's variable-length attention."""

import functools

import pytest
import torch

from optforge.kernels import linear_cross_entropy as chunked_loss
from optforge.kernels.sizes import rounded_up
from optforge.kernels.varlen_attention import varlen_attention, varlen_mask
from optforge.losses import builtin
from optforge.techniques.unpad import obstacles
from optforge.techniques.unpad.kernel_checks import HeadSizes, dropout_mismatch, kernel_mismatch
from optforge.tracing.parity import Mismatch
from tests.helpers import Training, small_gpt, token_batches
from tests.simulated_gpu import observing
from tests.techniques.test_unpad import (
    MODELS,
    Operators,
    assert_packed_trains_as_apart,
    label_counts,
    padded,
    rows_of_logits,
    was_unpadded,
)

pytestmark = pytest.mark.cuda
thorough = pytest.mark.thorough


@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_kernels_agree_with_the_cpu(dtype):
    assert kernel_mismatch(torch.device("cuda"), dtype) is None


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("checkpointing", ["none", pytest.param("selective", marks=thorough)])
def test_a_padded_batch_trains_the_same(side, checkpointing):
    training = padded(side=side, device="cuda")
    assert was_unpadded(training.check(f"checkpointing={checkpointing}", atol=1e-4))
    half = training.under(f"checkpointing={checkpointing}", "precision=bf16")
    assert was_unpadded(half) and half.update_error(training.plain(), training.start_weights()) < 0.1


@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 12), (torch.float16, 16)])
def test_attention_compiles_once_for_any_longest_record(dtype, size):
    """A size of 12 is padded, and so its scale is not the kernel's default."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(varlen_attention, backend=backend, fullgraph=True)
    operands = [torch.randn(1, heads, 24, size).to("cuda", dtype).requires_grad_() for heads in (4, 2, 2)]
    for first in (12, 15, 20):
        mask = varlen_mask(torch.tensor([0, first, 24], device="cuda"), first)
        results = []
        for attend in (compiled, varlen_attention):
            output = attend(*operands, mask)
            results.append([output, *torch.autograd.grad(output.square().sum(), operands)])
        torch.testing.assert_close(*results)
    assert len(graphs) == 1


@thorough
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_blocks_train_the_same(precision):
    model = functools.partial(small_gpt, layers=2, width=16)
    batches = functools.partial(token_batches, size=3)
    training = Training(model, batches, builtin.token_loss, device="cuda")
    outcome = training.under("compile_mode=default", f"precision={precision}")
    assert was_unpadded(outcome) and not outcome.applied["graph_breaks"]
    assert outcome.applied["compiled_graphs"] == 2  # the second takes any number of tokens
    limit = 1e-3 if precision == "fp32" else 0.1
    assert outcome.update_error(training.plain(), training.start_weights()) < limit


def packed_batch(lengths, rows=2):
    positions = torch.cat([torch.arange(length) for length in lengths]).repeat(rows, 1)
    tokens = torch.randint(3, 67, positions.shape, generator=torch.Generator().manual_seed(len(lengths)))
    return {"input_ids": tokens, "position_ids": positions}, tokens.roll(1)


def max_seqlens(calls):
    """What each call of an attention kernel was told is the longest record."""
    names = ("max_q", "max_k", "max_seqlen_q", "max_seqlen_k")
    return {call.arguments[name] for call in calls for name in names if name in call.arguments}


def name_of(call):
    is_operator = call.op is not None and not call.is_triton
    return call.op.overloadpacket.__name__ if is_operator else ""


def waits(calls):
    return [event for call in calls for event in call.events if event.startswith("wait")]


@pytest.mark.simulated_only
@pytest.mark.parametrize(
    ("form", "overrides"),
    [
        ("right", "precision=fp32"),
        ("left", "precision=bf16 checkpointing=full"),
        ("packed", "precision=fp32 checkpointing=selective"),
    ],
)
def test_the_kernel_is_told_the_longest_record_and_nothing_waits(form, overrides):
    if form != "packed":
        tokens = torch.randint(3, 67, (4, 12))
        real = torch.arange(12) < torch.tensor([[5], [3], [4], [4]])
        real = real.flip(1) if form == "left" else real
        batch = {"input_ids": tokens, "attention_mask": real.long()}, tokens.masked_fill(~real, -100)
    else:
        batch = packed_batch([5, 3, 4])
    with Training(MODELS["cacheless"], loss_fn=builtin.token_loss, device="cuda").start(*overrides.split()) as run:
        for _ in range(3):
            run.step(*batch)
        with observing() as calls:
            run.step(*batch)
    assert max_seqlens(calls) == {5}
    assert not waits(calls)


@pytest.mark.parametrize("name", ["ours", pytest.param("cacheless", marks=thorough)])
def test_packed_rows_are_captured(name):
    outcome = assert_packed_trains_as_apart(name, "cuda_graphs=step", atol=1e-4, device="cuda")
    assert outcome.applied["replays"] and was_unpadded(outcome)


@pytest.mark.simulated_only
def test_a_captured_step_is_not_replayed_for_a_longer_record_than_it_was_made_for():
    short, as_short, long = (packed_batch(lengths) for lengths in ([3, 3, 3, 3], [4, 4, 2, 2], [7, 2, 2, 1]))
    training = Training(loss_fn=builtin.token_loss, device="cuda")
    with training.start("cuda_graphs=step", "checkpointing=full") as run:
        with observing() as calls:
            for batch in (short, short, short, as_short):
                run.step(*batch)
        assert max_seqlens(calls) == {4} and run.applied["replays"] == 2
        with observing() as calls:
            run.step(*long)
        assert max_seqlens(calls) == {8} and run.applied["replays"] == 2


def test_a_padded_batch_is_captured_with_its_padding():
    outcome = Training(loss_fn=builtin.token_loss, device="cuda").check("cuda_graphs=step", atol=1e-4)
    assert "unpad" not in outcome.applied["fusions"]


@pytest.mark.simulated_only
@pytest.mark.parametrize(("dtype", "key_heads"), [(torch.bfloat16, 2), (torch.float32, 4)])
def test_a_layer_launches_nothing_but_the_attention_kernels(dtype, key_heads):
    def heads(count):
        return torch.ones(2, 12, count, 16, dtype=dtype, device="cuda", requires_grad=True).transpose(1, 2)

    operands = heads(4), heads(key_heads), heads(key_heads)
    mask = varlen_mask(torch.tensor([0, 5, 12, 24], device="cuda"), 12)
    upstream = torch.ones(2, 12, 4, 16, dtype=dtype, device="cuda")
    with Operators() as seen:
        torch.autograd.grad(varlen_attention(*operands, mask), operands, upstream)
    computing = [op.base for op in seen.ops if not op.operator.is_view]
    kind = "flash" if dtype == torch.bfloat16 else "efficient"
    assert computing == [f"_{kind}_attention_forward", f"_{kind}_attention_backward"]


def test_flash_attention_passes_the_check_of_its_dropout():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no flash attention")
    state = torch.cuda.get_rng_state()
    assert dropout_mismatch.__wrapped__(torch.device("cuda", 0), torch.bfloat16, HeadSizes(64, 64)) is None
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_model_with_attention_dropout_stays_padded_if_the_kernel_gets_its_gradient_wrong(monkeypatch):
    monkeypatch.setattr(obstacles, "dropout_mismatch", lambda *_: Mismatch("wrong dropout"))
    for dropout, why in ((0.1, "wrong dropout"), (0.0, None)):
        training = Training(functools.partial(small_gpt, dropout=dropout), loss_fn=builtin.token_loss, device="cuda")
        assert training.under().applied.get("ran_padded") == why


def test_no_logits_are_computed_without_a_label(monkeypatch):
    assert rows_of_logits(monkeypatch, "cuda") == [rounded_up(count) for count in label_counts()]


def test_more_labels_than_the_host_knew_of_are_not_dropped_in_silence():
    options = chunked_loss.LossOptions(torch.float32, -100, True, False, True, 2)
    hidden, weight = torch.ones(5, 3, device="cuda"), torch.ones(7, 3, device="cuda")
    assert chunked_loss.chunked_cross_entropy(hidden, weight, None, torch.arange(5, device="cuda"), options).isnan()
