"""A step, an inference and decoding as CUDA graphs."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import optforge
from optforge import RecipeError
from optforge.generation.gpt_decoder import Sampling
from optforge.runtime import private
from optforge.techniques import graphs
from tests.helpers import Training, adamw, never_waiting, sgd, small_gpt, token_batches, vector_batches
from tests.tasks.test_generate import PROMPTS, decode
from tests.training.test_any_model import Stack, normalised, regression

pytestmark = pytest.mark.cuda


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def six_batches():
    return token_batches(6)


@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize("extra", [[], ["micro_batch=3"], ["micro_batch=3", "checkpointing=selective"]], ids=str)
def test_replays_match_the_plain_loop(optimizer, extra):
    """The losses are read only at the end, so this also shows that returned values stay valid."""
    training = Training(batches=six_batches, optimizer=optimizer, scheduler=decay, device="cuda")
    outcome = training.check("cuda_graphs=step", *extra, clip=0.5)
    assert (outcome.applied["captured_graphs"], outcome.applied["replays"]) == (1, 4)


def test_a_replay_runs_no_python_of_the_model():
    calls = []
    with Training(device="cuda").start("cuda_graphs=step") as run:
        run.model.register_forward_hook(lambda *_: calls.append(1))
        for batch in six_batches():
            run.step(*batch)
    assert len(calls) == 3


def test_a_rate_of_zero_stops_the_weights():
    with Training(optimizer=adamw, device="cuda").start("cuda_graphs=step") as run:
        for batch in token_batches():
            run.step(*batch)
        before = run.state_dict()
        run.optimizer.param_groups[0]["lr"] = 0.0
        run.step(*batch)
        torch.testing.assert_close(run.state_dict(), before, atol=0, rtol=0)
        assert run.applied["replays"] == 3


def test_other_shapes_train_correctly():
    def batches():
        full, short = token_batches(7), token_batches(4, size=3, length=5)
        return [*full[:4], short[0], full[4], *short[1:], *full[5:]]

    assert (
        Training(batches=batches, optimizer=adamw, device="cuda").check("cuda_graphs=step").applied["captured_graphs"]
        == 2
    )


def test_batch_norm_counts_each_batch_once():
    regression(normalised, batches=lambda: vector_batches(6), device="cuda").check(
        "cuda_graphs=step", "checkpointing=full"
    )


@pytest.mark.parametrize("checkpointing", ["none", "full", "selective"])
def test_dropout_draws_anew_on_each_replay_and_is_reused_in_recomputation(checkpointing):
    training = Training(
        model=lambda: small_gpt(dropout=0.3, width=16), batches=lambda: token_batches(1) * 6, device="cuda"
    )
    training.check("cuda_graphs=step", f"checkpointing={checkpointing}")  # the plain loop draws from the same seed


def test_fp16_skips_an_overflow_on_replay():
    training = regression(Stack, scheduler=decay, device="cuda")
    batches = vector_batches(5)
    with training.start("cuda_graphs=step", "precision=fp16") as run:
        assert not any(run.step(*batch).skipped for batch in batches)
        before, steps = run.state_dict(), run.scheduler.last_epoch
        assert run.step(batches[0][0], batches[0][1] * 1e9).skipped
        torch.testing.assert_close(run.state_dict(), before, atol=0, rtol=0)
        assert (run.scheduler.last_epoch, run.applied["loss_scale"]) == (steps, 2**15)
        result = run.step(*batches[0])
        assert run.applied["replays"] == 4
    reference = regression(Stack, scheduler=decay, batches=lambda: [*batches, batches[0]], device="cuda").plain()
    assert result.grad_norm.item() == pytest.approx(reference.norms[-1], rel=0.01)


def test_changed_settings_get_a_new_graph():
    def between(step, model, optimizer):
        if step == 4:
            optimizer.param_groups[0]["weight_decay"] = 5.0
        if step == 8:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    Training(batches=lambda: token_batches(12), optimizer=adamw, between=between, device="cuda").check(
        "cuda_graphs=step"
    )


def test_what_cannot_be_captured_is_refused():
    with pytest.raises(RecipeError, match="Adagrad"):
        regression(Stack, optimizer=torch.optim.Adagrad, device="cuda").start("cuda_graphs=step")
    with pytest.raises(RecipeError, match=r"use run\.step"):
        regression(Stack, device="cuda").under("cuda_graphs=step", own_loop=True)
    with pytest.raises(RecipeError, match="betas changes at every step"):
        cycling = lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)  # noqa: E731
        regression(Stack, scheduler=cycling, device="cuda").under("cuda_graphs=step")


class Branching(Stack):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class CopyingFromHost(Stack):
    def forward(self, x):
        return super().forward(x * torch.tensor(2.0, device=x.device))


@pytest.mark.parametrize("model", [Branching, CopyingFromHost])
def test_a_wait_is_refused_with_its_line_before_any_capture(model, monkeypatch):
    monkeypatch.delattr(graphs.Graphs, "_capture")
    with pytest.raises(RecipeError, match=r"waits for the GPU at .*test_graphs.py:\d+"):
        regression(model, device="cuda").under("cuda_graphs=step")


def test_a_wait_in_the_first_steps_only_puts_the_capture_off():
    class Checking(Stack):
        calls = 0

        def forward(self, x):
            self.calls += 1
            assert self.calls > 2 or x.isfinite().all()
            return super().forward(x)

    training = regression(Checking, batches=lambda: vector_batches(5), device="cuda")
    assert training.check("cuda_graphs=step").applied["replays"] == 2


def test_after_a_failed_capture_the_device_still_draws_and_captures():
    class ReadingWhenCaptured(Stack):
        def forward(self, x):
            captured = getattr(self, "calls", 0) == 2
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x * x.sum().item() if captured else x)

    with pytest.raises(RecipeError, match="cannot read a tensor on the host"):
        regression(ReadingWhenCaptured, device="cuda").under("cuda_graphs=step")
    assert torch.randn(4, device="cuda").isfinite().all()
    assert regression(Stack, device="cuda").check("cuda_graphs=step").applied["replays"] == 2


def test_the_private_call_that_ends_a_failed_capture_is_there():
    with mock.patch.object(torch._C, "_cuda_endAllocateToPool") as ending:  # which raises if torch lacks it
        private.stop_allocating_from((0, 1), torch.device("cuda", 2))
    ending.assert_called_once_with(2, (0, 1))


@pytest.mark.parametrize("spare", [0, 2**40])
def test_graphs_give_up_their_memory_when_other_work_would_not_fit(spare, monkeypatch):
    held = itertools.count(step=2**20)
    monkeypatch.setattr(graphs, "held_bytes", lambda _: next(held))
    monkeypatch.setattr(graphs, "spare_bytes", lambda *_: spare)
    batches = [*token_batches(3), *token_batches(1, size=3), *token_batches(2)]
    training, counts = Training(batches=lambda: batches, optimizer=adamw, device="cuda"), []
    with training.start("cuda_graphs=step") as run:
        for batch in batches:
            run.step(*batch)
            counts.append(run.applied["captured_graphs"])
        run.evaluate(batches[:1])
        assert [*counts, run.applied["captured_graphs"]] == [0, 0, 1, bool(spare), 1, 1, bool(spare)]
        torch.testing.assert_close(dict(run.state_dict()), training.plain().weights, atol=1e-5, rtol=0)


def test_graphed_inference():
    model = nn.Sequential(normalised(), nn.Dropout()).cuda()
    inputs = [x.cuda() for x, _ in vector_batches(3)]
    call = optforge.graphed(model, inputs[0])
    outputs = [call(x) for x in (*inputs, inputs[0][:3])]
    assert model.training
    for x, output in zip((*inputs, inputs[0][:3]), outputs, strict=True):
        torch.testing.assert_close(output, model.eval()(x))


def test_captured_decoding_gives_the_same_tokens():
    assert decode(PROMPTS, "cuda_graphs=step", "fusion=none", device="cuda") == decode(PROMPTS, device="cuda")
    sampled = decode([[1]], "cuda_graphs=step", "fusion=none", device="cuda", sampling=Sampling(100.0))
    assert len(set(sampled[0][3:])) > 3  # each replay draws anew


def test_without_cuda_graphs_are_refused():
    with pytest.raises(RecipeError, match="cuda_graphs=none"):
        Training().start("cuda_graphs=step")
    with pytest.raises(RecipeError, match="CUDA GPU"):
        optforge.graphed(Stack(), torch.ones(1, 6))


def test_a_step_does_not_read_its_results_on_the_host():
    batch = [tensor.cuda() for tensor in vector_batches()[0]]
    with regression(Stack, device="cuda").start("micro_batch=3", "clip_norm=1", "precision=bf16") as run:
        for _ in range(3):  # these check the weighting of the loss
            run.step(*batch)
        with never_waiting():
            result = run.step(*batch)
    assert result.loss.isfinite()
