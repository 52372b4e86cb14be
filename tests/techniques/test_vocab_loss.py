"""The chunked vocabulary loss is the same loss, and takes no output away."""

import dataclasses
import functools
import types

import pytest
import torch
from torch.nn import functional as F

import optforge
from optforge.kernels import linear_cross_entropy as chunked_loss
from optforge.kernels.logit_transform import LogitTransform
from optforge.models.lstm import LstmLanguageModel
from tests.helpers import Training, small_gpt, token_batches, token_loss

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
BF16_MEAN = chunked_loss.LossOptions(torch.bfloat16, ignore_index=-100, mean=True, compiled=False)


@pytest.fixture(autouse=True)
def _many_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", 7)
    monkeypatch.setattr(chunked_loss, "_CPU_SLICE", 16)
    monkeypatch.setattr(chunked_loss, "_CHUNK_LOGITS", {"cpu": 1, "cuda": 1})


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def changed_in_place(logits, target):
    rows = logits.view(-1, 67)
    logits /= 2
    return F.cross_entropy(rows, target.flatten())


def with_gradient_penalty(logits, target):
    loss = token_loss(logits, target)
    (gradient,) = torch.autograd.grad(loss, with_gradient_penalty.weight(), create_graph=True)
    return loss + gradient.square().sum()


FUSED = {
    "plain": token_loss,
    "shifted": lambda y, t: F.cross_entropy(
        y[..., :-1, :].contiguous().float().view(-1, y.size(-1)), t[:, 1:].reshape(-1)
    ),
    "sum": lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten(), reduction="sum") / 50,
    "ignore_index": lambda y, t: F.cross_entropy(y.reshape(-1, 67), t.clamp(min=0).flatten(), ignore_index=0),
    "soft cap": lambda y, t: token_loss((y / 0.1).tanh() * 3, t),
    "then read": lambda y, t: token_loss(y, t) + y.logsumexp(-1).square().mean(),
}
NOT_FUSED = {
    "smoothing": lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten(), label_smoothing=0.1),
    "two caps": lambda y, t: token_loss(y.tanh().tanh(), t),
    "transposed": lambda y, t: F.cross_entropy(y.transpose(1, 2), t),
    "cut vocabulary": lambda y, t: token_loss(y[..., :60], t.clamp(max=59)),
    "custom function": lambda y, t: token_loss(Doubling.apply(y), t),
    "in place": changed_in_place,
}


@pytest.mark.parametrize("name", [*FUSED, *NOT_FUSED])
def test_any_use_of_the_logits_trains_the_same(name):
    applied = Training(loss_fn={**FUSED, **NOT_FUSED}[name]).check().applied
    assert ("vocab_loss" in applied["fusions"]) == (name in FUSED)


def test_a_head_with_a_bias():
    assert "vocab_loss" in Training(model=lambda: LstmLanguageModel(67, 1, 8, 0.0)).check().applied["fusions"]


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_frozen_bf16_head_among_fp32_weights(precision):
    def model():
        gpt = small_gpt()
        gpt.wte.bfloat16().requires_grad_(False)
        return gpt

    training = Training(model=model, loss_fn=lambda y, t: token_loss(y.float(), t))
    fused, plain = (training.under(f"precision={precision}", f"fusion.vocab_loss={on}") for on in (True, False))
    assert "vocab_loss" in fused.applied["fusions"]
    assert fused.weights["lm_head.weight"].dtype == torch.bfloat16
    assert fused.update_error(plain, training.start_weights()) < 0.02


def test_a_head_with_a_forward_of_the_users_own_is_left_alone():
    def model():
        gpt = small_gpt()
        doubled = functools.wraps(torch.nn.Linear.forward)(lambda head, x: 2 * F.linear(x, head.weight))
        gpt.lm_head.forward = types.MethodType(doubled, gpt.lm_head)
        return gpt

    assert "vocab_loss" not in Training(model=model).check().applied["fusions"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.thorough])])
def test_a_bf16_heads_gradient_is_summed_in_fp32(monkeypatch, device):
    """600 chunks add the same amount each. A sum in bf16 would stop growing after about 256."""
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", 1)
    torch.manual_seed(0)
    hidden = torch.randn(1, 8, device=device).bfloat16().expand(600, 8)
    target = torch.full((600,), 3, device=device)
    weight = torch.randn(11, 8, device=device).bfloat16().requires_grad_()
    wide = weight.detach().float().requires_grad_()
    loss = chunked_loss.chunked_cross_entropy(hidden, weight, None, target, BF16_MEAN)
    expected = F.cross_entropy(F.linear(hidden.float(), wide), target)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)
    assert (weight.grad - wide.grad).norm() < 0.02 * wide.grad.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_over_many_labels_does_not_overflow_fp16(monkeypatch, device):
    """As after short records, where one token follows the same large hidden state again and again."""
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", 64)
    hidden = torch.full((40, 8), 4000.0, device=device)
    weight = torch.zeros(11, 8, device=device, requires_grad=True)
    target = torch.full((40,), 3, device=device)
    options = dataclasses.replace(BF16_MEAN, dtype=torch.float16)
    (found,) = torch.autograd.grad(chunked_loss.chunked_cross_entropy(hidden, weight, None, target, options), weight)
    (expected,) = torch.autograd.grad(F.cross_entropy(F.linear(hidden, weight), target), weight)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.simulated_only])])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("label", [67, 127, 128, -1])
def test_a_label_outside_the_vocabulary_is_an_error(device, compiled, label):
    """A GPU pads 67 to 128. A real one reports the error later, and cannot be used after it."""
    hidden, weight = torch.ones(2, 8, device=device), torch.ones(67, 8, device=device)
    options = dataclasses.replace(BF16_MEAN, compiled=compiled)
    with pytest.raises(RuntimeError, match="out of bounds"):
        chunked_loss.chunked_cross_entropy(hidden, weight, None, torch.tensor([1, label], device=device), options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "logit_transform", [None, LogitTransform(0.25), LogitTransform(1 / 3, 3.0), LogitTransform(0.5, -3.0)]
)
def test_scaled_and_capped_logits_with_a_bias(device, logit_transform):
    torch.manual_seed(0)
    operands = [torch.randn(size, device=device, requires_grad=True) for size in [(9, 8), (67, 8), (67,)]]
    target = torch.tensor([5, -100, 66, 0, 1, -100, 2, 3, 4], device=device)
    options = dataclasses.replace(BF16_MEAN, dtype=torch.float32, logit_transform=logit_transform)
    found = chunked_loss.chunked_cross_entropy(*operands, target, options)
    expected = F.cross_entropy((logit_transform or LogitTransform()).of(F.linear(*operands)), target)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, operands)) for loss in (found, expected)))


@pytest.mark.cuda
def test_it_never_waits_for_the_gpu():
    operands = [torch.ones(size, device="cuda").bfloat16().requires_grad_() for size in [(9, 8), (67, 8), (67,)]]
    target = torch.ones(9, dtype=torch.int64, device="cuda")
    try:
        for mode in ("default", "error"):  # the first use checks the kernels
            torch.cuda.set_sync_debug_mode(mode)
            chunked_loss.chunked_cross_entropy(*operands, target, BF16_MEAN).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert operands[1].grad.dtype == torch.bfloat16


def test_a_tied_embeddings_gradient_is_added_into_the_heads():
    table = torch.randn(40, 8, requires_grad=True)
    tokens = torch.randint(40, (20,))
    options = dataclasses.replace(BF16_MEAN, dtype=torch.float32)
    loss = chunked_loss.chunked_cross_entropy(F.embedding(tokens, table), table, None, tokens, options)
    address_of_heads = loss.grad_fn.gradients.weight.data_ptr()
    loss.backward()
    assert table.grad.data_ptr() == address_of_heads


def test_second_derivatives():
    def between(step, model, _):
        with_gradient_penalty.weight = lambda: model.ln_f.weight

    Training(loss_fn=with_gradient_penalty, between=between).check()


def test_logits_kept_past_the_step_are_those_of_that_step():
    kept, (inputs, target) = [], token_batches()[0]
    with Training(loss_fn=lambda y, t: kept.append(y) or token_loss(y, t)).start() as run:
        expected = run.model(inputs)
        run.step(inputs, target)
    torch.testing.assert_close(kept[0] + 0, expected)


def test_all_the_logits_are_never_held():
    batch = token_batches(1, size=16, length=16, vocab=20000)[0]

    def peak(fusion):
        with Training(model=lambda: small_gpt(vocab_size=20000, width=8)).start(f"fusion={fusion}") as run:
            run.step(*batch)
            with optforge.track_memory() as memory:
                run.step(*batch)
                run.evaluate([batch])
            return memory.peak_bytes - memory.allocated_bytes

    assert peak("auto") < 0.25 * (16 * 16 * 20000 * 4) < peak("none") / 8


def test_padding_the_vocabulary_changes_no_probability():
    hidden, weight = torch.randn(5, 4), torch.randn(67, 4)
    padded = F.linear(hidden, *chunked_loss.pad_vocabulary(weight, None))
    assert padded.shape == (5, 128)
    torch.testing.assert_close(padded.softmax(-1)[:, :67], F.linear(hidden, weight).softmax(-1))
