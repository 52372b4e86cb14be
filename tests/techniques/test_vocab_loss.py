"""The chunked vocabulary loss is the same loss, and takes no output away."""

import functools
import types

import pytest
import torch
from torch.nn import functional as F

import optforge
from optforge.models.lstm import LstmLanguageModel
from optforge.runtime import private
from optforge.techniques.fusions import chunked_loss
from tests.helpers import Training, small_gpt, token_batches, token_loss

BF16_MEAN = chunked_loss.LossOptions(torch.bfloat16, ignore_index=-100, mean=True, compiled=False)


@pytest.fixture(autouse=True)
def _many_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", 7)
    monkeypatch.setattr(chunked_loss, "_CPU_SLICE", 16)
    monkeypatch.setitem(chunked_loss._CHUNK_LOGITS, "cpu", 1)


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


@pytest.mark.parametrize("as_gpu", [False, True])
def test_a_bf16_heads_gradient_is_summed_in_fp32(monkeypatch, as_gpu):
    """600 chunks add the same amount each. A sum in bf16 would stop growing after about 256."""
    monkeypatch.setattr(chunked_loss, "runs_as_gpu", lambda _: as_gpu)
    monkeypatch.setitem(chunked_loss._CHUNK_LOGITS, "cuda", 1)
    torch.manual_seed(0)
    hidden, target = torch.randn(1, 8).bfloat16().expand(4200, 8), torch.full((4200,), 3)
    weight = torch.randn(11, 8).bfloat16().requires_grad_()
    wide = weight.detach().float().requires_grad_()
    loss = chunked_loss.chunked_cross_entropy(hidden, weight, None, target, BF16_MEAN)
    expected = F.cross_entropy(F.linear(hidden.float(), wide), target)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)
    assert (weight.grad - wide.grad).norm() < 0.02 * wide.grad.norm()


@pytest.mark.parametrize("as_gpu", [False, True])
def test_no_value_is_read_on_the_host(monkeypatch, as_gpu):
    """Fake tensors have no values, so any read of one raises."""
    monkeypatch.setattr(chunked_loss, "runs_as_gpu", lambda _: as_gpu)
    with private.fake_tensor_mode():
        hidden, weight, bias = (torch.empty(size).bfloat16().requires_grad_() for size in [(20, 8), (67, 8), (67,)])
        chunked_loss.chunked_cross_entropy(hidden, weight, bias, torch.empty(20).long(), BF16_MEAN).backward()
    assert weight.grad.dtype == torch.bfloat16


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


def test_the_form_for_the_compiler_equals_the_eager_one(monkeypatch):
    logits, target = torch.randn(5, 9), torch.randint(8, (5,))
    logits[:, 8] = float("-inf")
    eager = chunked_loss._softmax_step(logits.clone(), target, True)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(chunked_loss._softmax_step(logits, target, True), eager)
