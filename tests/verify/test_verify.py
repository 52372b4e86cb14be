"""verify passes what is right and catches planted faults."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optforge
from optforge.kernels import linear_cross_entropy as chunked_loss
from optforge.parallel import backend as base
from optforge.parallel.data import dtensors, fsdp
from optforge.runtime.world import World, close_process_group, loopback_environment
from optforge.techniques.technique import Technique
from optforge.training import assembly
from optforge.training.model_options import ModelOptions
from optforge.verify.plain_loop import unquantized_first_loss
from optforge.verify.trials import Split, Trials
from tests.helpers import job, small_gpt, token_batches, token_loss, vector_batches
from tests.training.test_any_model import Stack, normalised


def verify_gpt(*overrides, model=small_gpt, ranks=1):
    batches = iter(token_batches())
    recipe = optforge.load_recipe(*overrides)
    return optforge.verify(
        model, lambda: next(batches), recipe, optimizer=torch.optim.AdamW, loss_fn=token_loss, ranks=ranks
    )


def verify_regression(model, *overrides, loss_fn=F.mse_loss, **options):
    recipe = optforge.load_recipe(*overrides)
    return optforge.verify(
        model, lambda: vector_batches()[0], recipe, optimizer=torch.optim.Adam, loss_fn=loss_fn, **options
    )


@pytest.fixture(autouse=True)
def _no_group_left_open():
    close_process_group()
    yield
    close_process_group()


def test_it_starts_its_ranks_after_a_sharded_run_on_one_rank():
    assert verify_gpt("sharding=full").ok
    assert torch.distributed.is_initialized()  # optforge keeps the group that it has opened for that one rank.
    assert verify_gpt("pipeline=gpipe", ranks=None).ok


def test_it_keeps_to_a_group_that_the_user_has_opened(monkeypatch):
    for key, value in loopback_environment().items():
        monkeypatch.setenv(key, value)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with pytest.raises(optforge.RecipeError, match="ranks=2, but 1 are running"):
        verify_gpt("sharding=full", ranks=2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16_true"])
def test_right_recipes_pass_with_dropout(precision):
    verdict = verify_gpt(
        f"precision={precision}",
        "micro_batch=3",
        "checkpointing=full",
        "clip_norm=0.5",
        model=lambda: small_gpt(dropout=0.2),
    )
    assert verdict and not verdict.coupled, str(verdict)
    assert "Dropout is off" in str(verdict) and "PASS" in str(verdict)


def test_it_starts_its_own_ranks():
    verdict = verify_gpt("sharding=zero3", ranks=2)
    assert verdict.ok and verdict.applied["ranks"] == 2, str(verdict)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_stale_optimizer_is_caught(monkeypatch, precision):
    monkeypatch.setattr(dtensors, "rebind", lambda *_: None)
    monkeypatch.setattr(fsdp.FsdpBackend, "loose_parameters", lambda _: [])
    verdict = verify_gpt("sharding=full", "checkpointing=full", f"precision={precision}")
    assert not verdict and verdict.causes == ("sharding",)
    assert verdict.worst()[0].error == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gradient_off_by_two_under_adam_is_caught(monkeypatch, precision):
    backward = chunked_loss._ChunkedLoss.backward
    monkeypatch.setattr(chunked_loss._ChunkedLoss, "backward", lambda ctx, upstream: backward(ctx, 2 * upstream))
    verdict = verify_gpt("checkpointing=full", f"precision={precision}")
    assert not verdict and verdict.causes == ("fusion",)
    assert verdict.worst()[0].ok and not verdict.worst("grad_norm")[0].ok  # Adam hides it in the update


def test_one_parameters_gradient_off_by_two_is_named(monkeypatch):
    step = base.Backend.step

    def halving(self, used, update):
        self.model.h[1].ln_2.weight.grad /= 2
        step(self, used, update)

    monkeypatch.setattr(base.Backend, "step", halving)
    assert "optimizer state of h.1.ln_2.weight" in verify_gpt("precision=bf16").summary()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_untied_weight_is_caught(monkeypatch, precision):
    def untying(target):
        if target.recipe.checkpointing.is_on:
            target.model.lm_head.weight = nn.Parameter(target.model.wte.weight.detach().clone())

    monkeypatch.setattr(assembly, "TECHNIQUES", (Technique("checkpointing", untying), *assembly.TECHNIQUES))
    verdict = verify_gpt("checkpointing=full", "micro_batch=2", f"precision={precision}")
    assert verdict.causes == ("checkpointing",)
    assert {check.name for check in verdict.worst(count=2)} == {"wte.weight", "lm_head.weight"}


def test_a_model_that_autocast_itself_moves_far_is_held_to_the_autocast_loop():
    class Sensitive(nn.Linear):
        def forward(self, x):
            return (300 * super().forward(x).float()).sin()

    verdict = verify_regression(lambda: Sensitive(6, 6), "precision=bf16", "fusion=none")
    assert verdict.ok and verdict.reference == "bf16 autocast" and "sensitive to bf16" in str(verdict), str(verdict)


def contrastive(output, target):
    return F.cross_entropy(output @ target.T, torch.arange(len(output)))


def test_coupling_is_reported():
    verdict = verify_regression(Stack, "micro_batch=4", loss_fn=contrastive)
    assert verdict.ok and verdict.coupled and "plain loop on the whole batch" in str(verdict), str(verdict)
    verdict = verify_regression(normalised, "micro_batch=4", "allow_resplit=true", loss_fn=F.mse_loss)
    assert verdict.ok and verdict.coupled and "the same pieces" in str(verdict), str(verdict)


def test_a_wrong_count_fails_and_is_not_taken_for_coupling():
    def large_only(output, target):
        return (output - target)[target > 0].square().mean()

    verdict = verify_regression(Stack, "micro_batch=3", loss_fn=large_only, count_fn=lambda _, target: len(target))
    assert (verdict.ok, verdict.coupled, verdict.causes) == (False, False, ("micro_batch",))
    assert verify_regression(Stack, "micro_batch=3", loss_fn=large_only)


def test_terms_with_counts_of_their_own_are_not_taken_for_coupling():
    def two_counts(output, target):
        return (output - target)[target > 0].square().mean() + output.abs().mean()

    verdict = verify_regression(Stack, "micro_batch=3", loss_fn=two_counts)
    assert verdict.ok and not verdict.coupled, str(verdict)


def test_randomness_that_is_not_a_dropout_layer():
    class Noisy(Stack):
        def body(self, x):
            return super().body(F.dropout(x, 0.5))

    verdict = verify_regression(Noisy, "micro_batch=4")
    assert verdict.ok and "random numbers" in str(verdict), str(verdict)


def test_the_task_follows_the_verdict(tmp_path):
    small = ("task=verify", "model.layers=1", "seq_len=16", "precision=bf16")
    assert job(tmp_path, *small)["verify"]["ok"]
    results = job(tmp_path, *small, "verify.tolerance=1e-3")
    assert (results["status"], results["verify"]["causes"]) == ("failed", ["precision"])


def test_the_unquantized_first_loss_takes_no_backward_pass():
    backward_passes = []

    def counting_loss(output, target):
        loss = F.mse_loss(output, target)
        loss.register_hook(backward_passes.append)
        return loss

    batch, world = vector_batches()[0], World(torch.device("cpu"), alone=True)
    trials = Trials(Stack, [batch], torch.optim.Adam, world, 0, ModelOptions(counting_loss))
    wanted = F.mse_loss(trials.new_model()(batch[0]), batch[1]).item()
    assert unquantized_first_loss(trials, Split()) == pytest.approx(wanted)
    assert unquantized_first_loss(trials, Split(micro_batch=3, joins_outputs=True)) == pytest.approx(wanted)
    assert not backward_passes

    trials = Trials(Stack, [batch], torch.optim.Adam, world, 0, ModelOptions(F.mse_loss))
    model = trials.new_model()
    trials.make_model = lambda: model
    assert unquantized_first_loss(trials, Split(micro_batch=3)) == pytest.approx(wanted)
    assert all(weight.grad is None for weight in model.parameters())
