"""AdamW8bit, Muon, stochastic rounding and the wsd schedule."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import optforge
from optforge import AdamW8bit, Muon, RecipeError
from optforge.optim import adamw_8bit, muon, stochastic_rounding
from optforge.recipe.settings import ScheduleSettings
from tests.helpers import (
    SMALL,
    OnRanks,
    Training,
    adamw,
    final_weights,
    good_job,
    main,
    recipe_of,
    sgd,
    share,
    shared_folder,
    small_gpt,
    token_batches,
)

three = OnRanks(3, thorough_values=["ddp"])
four = OnRanks(4)
KINDS = {
    "8bit": Training(optimizer=lambda weights: AdamW8bit(weights, 1e-2, eps=1e-4, weight_decay=0.1)),
    "muon": Training(optimizer=lambda model: Muon(model, 1e-2, eps=1e-4), by_model=True),
}


def noisy_walk(kind, scale, betas, steps=300):
    generator, weight = torch.Generator().manual_seed(0), nn.Parameter(torch.zeros(2000))
    optimizer, drift = kind([weight], 1e-2, betas), torch.randn(2000, generator=generator)
    for step in range(steps):
        weight.grad = scale * 0.99**step * (0.3 * drift + torch.randn(2000, generator=generator))
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e3])
@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.9, 0.999)])
def test_8_bits_follow_adamw_at_any_scale(scale, betas):
    ours, exact = (noisy_walk(kind, scale, betas) for kind in (AdamW8bit, torch.optim.AdamW))
    assert 0 < (ours - exact).norm() / exact.norm() < 0.1 and ours.norm() / exact.norm() == pytest.approx(1, abs=0.03)


def test_a_weight_comes_to_rest_when_its_gradient_ends():
    optimizer = AdamW8bit([weight := nn.Parameter(torch.zeros(3))], weight_decay=0)
    for step in range(200):
        before, weight.grad = weight.detach().clone(), torch.tensor([1.0, -1.0, 0.0]) * (step < 5)
        optimizer.step()
    assert torch.equal(weight, before) and weight[0] < 0 == weight[2]


def test_the_state_is_a_quarter_and_survives_a_state_dict():
    def stepped(kind):
        optimizer = kind([weight := nn.Parameter(torch.ones(5, 7, dtype=torch.bfloat16))])
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        return optimizer, optimizer.state[weight]

    (optimizer, state), (other, _) = stepped(AdamW8bit), stepped(AdamW8bit)
    assert sum(value.nbytes for value in state.values() if torch.is_tensor(value)) == 5 * 7 * 2
    other.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)


def test_the_size_of_its_pieces_changes_nothing(monkeypatch):
    whole = KINDS["8bit"].plain()
    monkeypatch.setitem(adamw_8bit._BUCKET_ELEMENTS, "cpu", 100)
    KINDS["8bit"].plain().assert_equals(whole, 1e-6)


def test_muon_is_torchs_on_matrices_and_adamw_on_the_rest():
    def of_torch(model):
        matrices = [w for w in model.h.parameters() if w.ndim == 2]
        rest = torch.optim.AdamW(list(set(model.parameters()) - set(matrices)), 1e-2, (0.9, 0.95), 1e-4)
        own = torch.optim.Muon(matrices, 1e-2, 1e-2, adjust_lr_fn="match_rms_adamw")
        rest.register_step_post_hook(lambda *_: own.step())
        return rest

    once = {"batches": lambda: token_batches(1), "by_model": True}
    ours, theirs = Training(optimizer=KINDS["muon"].optimizer, **once), Training(optimizer=of_torch, **once)
    assert ours.plain().update_error(theirs.plain(), ours.start_weights()) < 0.05  # torch's works in bf16


def assert_as_on_one_device(kind, *overrides, device="cpu"):
    training = Training(**vars(KINDS[kind]) | {"device": device})
    error = training.under(*overrides).update_error(training.plain(), training.start_weights())
    allowed = 5e-3 if kind == "8bit" else 1e-3  # a code may round the other way
    if kind == "muon" and device == "cuda":
        allowed = 3e-2  # it orthogonalizes in bf16 there
    assert error < allowed, error


@three.case(KINDS, ["ddp", "full", "offload"], thorough=lambda _, sharding: sharding == "offload")
def the_update_is_that_of_one_device(kind, sharding):
    assert_as_on_one_device(kind, f"sharding={sharding}")


@three.case(thorough=lambda: True)
def eight_bits_under_zero():
    assert_as_on_one_device("8bit", "sharding=zero2")


@three.case(["ddp", "full"])
@four.case(["hybrid", "ddp pipeline=1f1b", "full pipeline=1f1b"], thorough=lambda _: True)
def each_matrix_is_orthogonalized_once(sharding):
    with mock.patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as spy:
        KINDS["muon"].under(*f"sharding={sharding}".split())
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, spy.call_count)
    assert sum(counts) == 4 * 12 and min(counts) > 0
    assert_as_on_one_device("muon", *f"sharding={sharding}".split())


@pytest.mark.parametrize("name", ["adamw_8bit", "muon"])
@pytest.mark.thorough
def test_a_job_resumes_at_another_number_of_ranks(tmp_path, name):
    common = *SMALL, f"optimizer={name}", "schedule=constant", "optimizer.eps=1e-4"
    whole = good_job(tmp_path / "whole", *common)
    first = good_job(tmp_path / "first", *common, "steps=2", "sharding=full")
    rest = good_job(tmp_path / "rest", *common, f"resume={first['checkpoints']['last']}")
    torch.testing.assert_close(final_weights(rest), final_weights(whole), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["adamw_8bit", "muon"])
@pytest.mark.parametrize("task", ["task=verify", "task=estimate hardware=h100"])
def test_it_is_verified_and_estimated(tmp_path, name, task):
    done = main(tmp_path, *SMALL, f"optimizer={name}", *task.split())
    assert ("PASS" if "verify" in task else "FITS") in done.output and "No cost" not in done.output


@pytest.mark.thorough
def test_8_bits_compiled():
    assert_as_on_one_device("8bit", "compile_mode=default")


def test_refusals_name_the_fix():
    with pytest.raises(RecipeError, match="Use sharding=full"):
        KINDS["muon"].start("sharding=zero2")
    with pytest.raises(RecipeError, match="Use cuda_graphs=none"):
        KINDS["8bit"].start("cuda_graphs=step")
    with pytest.raises(RecipeError, match="optimizer=adamw"):
        Muon(nn.Linear(2, 2))
    with pytest.raises(RecipeError, match="Use precision=bf16_true"):
        recipe_of("precision=bf16", "+precision.rounding=stochastic")


STOCHASTIC = "precision=bf16_true", "precision.rounding=stochastic"


def moved_by_small_updates(kind, *overrides, device="cpu"):
    model = nn.Linear(64, 64, bias=False)
    nn.init.ones_(model.weight)
    options = {"loss_fn": lambda output, _: output.float().sum(), "device": device}
    with optforge.apply_recipe(
        model, lambda w: kind(w, lr=1e-4, weight_decay=0), recipe_of(*overrides), **options
    ) as run:
        for _ in range(50):
            run.step(torch.ones(1, 64), torch.zeros(1))
        assert all(
            v.dtype != torch.float32
            for s in run.optimizer.state.values()
            for v in s.values()
            if torch.is_tensor(v) and v.ndim
        )
    return 1 - model.weight.float().mean().item()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, AdamW8bit])
def test_small_updates_are_kept_on_average(kind, monkeypatch):
    monkeypatch.setattr(stochastic_rounding, "_AT_ONCE", 1500)
    assert moved_by_small_updates(kind, "precision=bf16_true") == 0
    assert moved_by_small_updates(kind, *STOCHASTIC) == pytest.approx(50e-4, rel=0.08)


@three.case(["ddp", "full"], ["adamw", "muon"])
def rounding_is_the_same_on_replicas_and_after_a_resume(sharding, kind):
    training, batches = KINDS.get(kind, Training(optimizer=adamw)), token_batches()
    whole = training.under(*STOCHASTIC, f"sharding={sharding}")
    assert whole.update_error(training.plain(), training.start_weights()) < 0.5
    with shared_folder() as folder:
        for part in (batches[:2], batches[2:]):
            with training.start(*STOCHASTIC, f"sharding={sharding}") as run:
                if (folder / "saved").exists():
                    run.load(folder / "saved")
                for batch in part:
                    run.step(*share(batch))
                run.save(folder / "saved")
                weights = run.state_dict()
    everyones = [None] * 3
    dist.all_gather_object(everyones, weights)
    for theirs in everyones:
        torch.testing.assert_close(theirs, whole.weights, atol=0, rtol=0)


def test_stochastic_rounding_verifies():
    batches, options = iter(token_batches()), {"optimizer": sgd, "loss_fn": Training.loss_fn}
    assert optforge.verify(small_gpt, lambda: next(batches), recipe_of(*STOCHASTIC), **options)


def test_offload_stochastic_rounding_and_wsd_from_the_command_line(tmp_path):
    results = good_job(tmp_path, *SMALL, *STOCHASTIC, "checkpointing=offload", "schedule=wsd", "schedule.decay=0.5")
    losses = results["metrics"]["losses"]
    assert losses[-1] < losses[0] and results["applied"]["blocks_checkpointed"] == 2


def test_wsd_warms_up_holds_and_falls():
    context = mock.Mock(**{"job.schedule": ScheduleSettings("wsd", warmup=2, decay=0.4)})
    from optforge.jobs.context import Context

    (factor,) = Context.make_scheduler(context, sgd([nn.Parameter(torch.ones(1))]), 10).lr_lambdas
    assert [factor(step) for step in range(10)] == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extra", ["compile_mode=none", "compile_mode=default"])
def test_on_a_gpu(kind, extra):
    assert_as_on_one_device(kind, extra, device="cuda")


@pytest.mark.cuda
def test_stochastic_rounding_on_a_gpu():
    assert moved_by_small_updates(torch.optim.AdamW, *STOCHASTIC, device="cuda") == pytest.approx(50e-4, rel=0.08)


test_on_three_ranks, test_on_four_ranks = three.as_test(), four.as_test()
