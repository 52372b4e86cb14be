"""Several optimizers, frozen models, several runs, whole weights, and loops that go round a run."""

import copy
import io
import json
import warnings
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optforge
from docs.examples import gan
from optforge import RecipeError
from optforge.runtime.trees import local
from tests.helpers import (
    OnRanks,
    Training,
    adamw,
    rank,
    ranks,
    recipe_of,
    sgd,
    share,
    shared_folder,
    small_gpt,
    token_batches,
    token_loss,
)

two = OnRanks(2, thorough_values=["sharding=ddp"])
close = lambda ours, theirs: torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)  # noqa: E731


def on_one_and_two_ranks(*layouts, often=2):
    """A plain test with no sharding, and a case on two ranks for each layout."""

    def register(function):
        two.case(layouts, thorough=lambda layout: layout not in layouts[:often])(function)
        globals()[f"test_{function.__name__}"] = lambda: function("sharding=none")
        return function

    return register


def two_optimizers(sparse=False):
    torch.manual_seed(0)
    model = small_gpt()
    model.wpe.sparse = sparse
    second = [model.wpe.weight] if sparse else [weight for weight in model.parameters() if weight.ndim == 1]
    first = [weight for weight in model.parameters() if weight not in set(second)]
    optimizers = [adamw(first), torch.optim.SparseAdam(second, eps=1e-4) if sparse else sgd(second)]
    return (
        model,
        optimizers,
        [torch.optim.lr_scheduler.StepLR(each, 1, 0.8 - n / 2) for n, each in enumerate(optimizers)],
    )


def plain_with_two(clip=None, sparse=False, second_every=1):
    model, optimizers, schedulers = two_optimizers(sparse)
    for step, (inputs, target) in enumerate(token_batches(), 1):
        token_loss(model(inputs), target).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer, scheduler in list(zip(optimizers, schedulers, strict=True))[: 1 + (step % second_every == 0)]:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model.state_dict()


def start_with_two(*overrides, sparse=False):
    model, optimizers, schedulers = two_optimizers(sparse)
    return optforge.apply_recipe(model, optimizers, recipe_of(*overrides), loss_fn=token_loss, scheduler=schedulers)


@on_one_and_two_ranks("sharding=full", "pipeline=1f1b", "sharding=ddp", "sharding=zero3", "tensor_parallel=2", often=3)
def two_optimizers_are_clipped_together_and_resume(layout):
    with shared_folder() as folder:
        for leg in (slice(0, 2), slice(2, 4)):
            with start_with_two(layout, "clip_norm=0.5", "micro_batch=3") as run:
                if leg.start:
                    run.load(folder)
                for batch in token_batches()[leg]:
                    run.step(*share(batch, run))
                run.save(folder)
                weights = run.state_dict()
    close(weights, plain_with_two(clip=0.5))
    assert [type(each).__name__ for each in run.optimizer] == ["AdamW", "SGD"]


@on_one_and_two_ranks("sharding=ddp", "sharding=full")
def a_sparse_embedding_has_an_optimizer_of_its_own(layout):
    with start_with_two(layout, sparse=True) as run:
        for batch in token_batches():
            run.step(*share(batch))
        close(run.state_dict(), plain_with_two(sparse=True))


def matrices_and_rest(weights):
    return [torch.optim.Muon([w for w in weights if w.ndim == 2]), adamw([w for w in weights if w.ndim < 2])]


@on_one_and_two_ranks("sharding=full")
def verify_takes_several_optimizers(layout):
    options = {"optimizer": matrices_and_rest, "loss_fn": token_loss, "scheduler": torch.optim.lr_scheduler.LinearLR}
    verdict = optforge.verify(small_gpt, lambda: token_batches()[0], recipe_of(layout), **options)
    assert verdict.ok, str(verdict)


@pytest.mark.thorough
def test_micro_batch_auto_takes_several_optimizers():
    with start_with_two("micro_batch=auto") as run, warnings.catch_warnings(action="error"):
        run.step(*token_batches()[0])
        assert run.applied["micro_batch"] == 8


def test_bad_lists_of_optimizers_are_refused():
    model, recipe = small_gpt(), recipe_of()
    with pytest.raises(RecipeError, match=r"wte\.weight is in two of the optimizers"):
        optforge.apply_recipe(model, [sgd(model.parameters()), adamw(model.parameters())], recipe)
    with pytest.raises(RecipeError, match="For a frozen model, pass None"):
        optforge.apply_recipe(model, [], recipe)
    with pytest.raises(RecipeError, match="for each of the 2 optimizers"):
        optforge.apply_recipe(model, matrices_and_rest, recipe, scheduler=[torch.optim.lr_scheduler.LinearLR])


@on_one_and_two_ranks("sharding=ddp", "sharding=full", "sharding=grad_op")
def an_optimizer_that_the_loop_steps_finds_its_gradients(layout):
    model, (first, second), schedulers = two_optimizers()
    options = {"loss_fn": token_loss, "scheduler": schedulers[0]}
    with optforge.apply_recipe(model, first, recipe_of(layout, "micro_batch=3"), **options) as run:
        for step, batch in enumerate(token_batches(), 1):
            run.step(*share(batch))
            if step % 2 == 0:
                second.step()
                second.zero_grad()
                schedulers[1].step()
        close(run.state_dict(), plain_with_two(second_every=2))


@two.case(["sharding=zero3", "pipeline=gpipe"])
def an_optimizer_that_would_find_no_gradients_is_refused(layout):
    model, (first, second), _ = two_optimizers()
    with optforge.apply_recipe(model, first, recipe_of(layout), loss_fn=token_loss) as run:
        run.step(*share(token_batches()[0], run))
        with pytest.raises(RecipeError, match="as a list"):
            second.step()


@on_one_and_two_ranks("sharding=full", "sharding=zero3", "sharding=zero2", "tensor_parallel=2")
def a_frozen_model_is_sharded_in_the_compute_dtype(layout):
    plain, (inputs, target) = Training().build()[0], token_batches()[0]
    recipe = recipe_of(layout, "precision=bf16")
    with optforge.apply_recipe(copy.deepcopy(plain), None, recipe, loss_fn=token_loss) as run:
        for _ in range(4):
            logits = run(inputs)
        weights = list(run.model.parameters())
        assert {(weight.dtype, weight.requires_grad) for weight in weights} == {(torch.bfloat16, False)}
        held = sum(local(weight).numel() for weight in weights) / sum(w.numel() for w in plain.parameters())
        assert (held < 0.6) == (layout not in ("sharding=none", "sharding=zero2"))
        assert not logits.requires_grad and run.optimizer is None
        torch.testing.assert_close(logits.float(), plain(inputs), atol=0.01, rtol=0)
        assert run.evaluate([(inputs, target)]).loss == pytest.approx(
            token_loss(plain(inputs), target).item(), abs=0.01
        )
        with pytest.raises(RecipeError, match="no optimizer"):
            run.step(inputs, target)


@on_one_and_two_ranks("sharding=full")
def gradients_pass_through_a_frozen_model(layout):
    (_, plain), _, ((inputs, _), *_) = gan.build()
    with optforge.apply_recipe(copy.deepcopy(plain), None, recipe_of(layout)) as frozen:
        for _ in range(4):
            close(*(torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs) for model in (frozen, plain)))


def test_a_frozen_model_cannot_share_the_weights_of_a_run():
    with Training().start() as run, pytest.raises(RecipeError, match=r"copy\.deepcopy"):
        optforge.apply_recipe(nn.Sequential(run.model.h[0]), None, recipe_of())


def started_gan(stack, layout):
    models, optimizers, data = gan.build()
    recipe = recipe_of(layout, "micro_batch=3")
    return *(
        stack.enter_context(optforge.apply_recipe(*each, recipe)) for each in zip(models, optimizers, strict=True)
    ), data


def weights_of(*each):
    return [one.state_dict() for one in each]


@on_one_and_two_ranks("sharding=full", "sharding=ddp", "sharding=grad_op")
def gradients_that_arrive_during_an_update_enter_it(layout):
    """The two losses have other counts, and the actor's passes through the critic."""
    (actor, critic), optimizers, data = gan.build()
    for real, noise in data:
        F.mse_loss(critic(real).expand(-1, 3), noise[:, :3]).backward()
        critic(actor(noise)).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with ExitStack() as stack:
        a, c, _ = started_gan(stack, layout)
        for step, (real, noise) in enumerate(map(share, data)):
            for x, y in c.microbatches(real, noise):
                c.backward(F.mse_loss(c(x).expand(-1, 3), y[:, :3]))
            for z, _ in a.microbatches(noise):
                a.backward(c(a(z)).mean())
            for run in (a, c) if step % 2 else (c, a):
                run.update()
        close(weights_of(a, c), weights_of(actor, critic))


@on_one_and_two_ranks("sharding=full", "sharding=ddp")
def gradients_of_an_earlier_forward_pass_are_dropped(layout):
    from tests.training.test_examples import plain_gan

    with ExitStack() as stack:
        g, d, data = started_gan(stack, layout)
        for real, noise in map(share, data):
            fake = g(noise)
            for x, y in d.microbatches(fake.detach(), real):
                d.backward((F.softplus(-d(y)) + F.softplus(d(x))).mean())
            d.update()
            loss = F.softplus(-d(fake)).mean()
            for _ in g.microbatches(noise[:1]):
                g.backward(loss)
            g.update()
        close(weights_of(g, d), list(plain_gan()))


@two.case()
def ranks_at_different_runs_are_told_so():
    with pytest.raises(RecipeError, match="different runs"), ExitStack() as stack:
        *runs, data = started_gan(stack, "sharding=ddp")
        next(runs[rank()].microbatches(data[0][0]))


@on_one_and_two_ranks("sharding=full")
def one_checkpoint_holds_several_runs(layout):
    with shared_folder() as folder, ExitStack() as stack:
        saved = gan.train(recipe_of(layout), folder / "step1")
        g, d, _ = started_gan(stack, layout)
        runs = {"generator": g, "critic": d}
        assert optforge.load_runs(runs, folder) is None and g.steps == d.steps == 4
        close(weights_of(g, d), list(saved))
        optforge.save_runs(runs, folder / "step1", {"epoch": 1})

        g.load_state_dict({key: value + 1 for key, value in saved[0].items()})
        d.load_state_dict({key: value * torch.nan for key, value in saved[1].items()})
        with pytest.raises(optforge.errors.TrainingStoppedError, match="not finite"):
            optforge.save_runs(runs, folder / "step1")
        with pytest.raises(RecipeError, match="another model"):
            optforge.load_runs({"generator": g, "critic": stack.enter_context(Training().start(layout))}, folder)
        assert not torch.equal(g.state_dict()["2.bias"], saved[0]["2.bias"])
        assert optforge.load_runs(runs, folder / "step1") == {"epoch": 1}
        close(weights_of(g, d), list(saved))

        assert json.loads((folder / "step1/checkpoint.json").read_text())["runs"] == ["generator", "critic"]
        with pytest.raises(RecipeError, match=r"optforge\.load_runs"):
            g.load(folder)
        with pytest.raises(RecipeError, match="has the runs generator, critic"):
            optforge.load_runs({"g": g}, folder)


LAYOUTS = "sharding=full", "sharding=zero3", "pipeline=1f1b", "tensor_parallel=2", "sharding=zero2", "sharding=offload"


@on_one_and_two_ranks(*LAYOUTS, often=4)
def whole_weights_go_out_and_in(layout):
    case, batches = Training(), token_batches()
    with case.start(layout) as run:
        run.step(*share(batches[0], run))
        best, on_first = run.state_dict(), run.state_dict(rank0_only=True)
        with run.gathered() as whole:
            for _ in range(1 + rank()):
                logits = whole(batches[0][0])
            kept = copy.deepcopy(whole)
        for state in (best, on_first):
            run.step(*share(batches[1], run))
            run.load_state_dict(state)
            torch.testing.assert_close(run.state_dict(), best, atol=0, rtol=0)
            assert run.evaluate([batches[0]]).loss == pytest.approx(token_loss(logits, batches[0][1]).item())
        run.step(*share(batches[1], run))
        close(kept.state_dict(), best)
        close(kept(batches[0][0]), logits)
        with pytest.raises(RecipeError, match=r"ln_f\.bias is only in the model"):
            run.load_state_dict({key: value for key, value in best.items() if key != "ln_f.bias"})
        if ranks() > 1:
            with pytest.raises(RecipeError, match=r"run\.gathered"):
                torch.optim.swa_utils.AveragedModel(run.model)
            with pytest.raises(RecipeError, match="is for reading"), run.gathered() as whole:
                whole.load_state_dict(best)
        if layout in LAYOUTS[:4]:
            with pytest.raises(RecipeError, match=r"run\.load_state_dict"):
                run.model.load_state_dict(best)


def test_a_pickle_of_the_model_leaves_the_run_behind():
    model, file = nn.Linear(2, 2), io.BytesIO()
    with optforge.apply_recipe(model, sgd, recipe_of()):
        torch.save(model, file)
    assert b"Trainer" not in file.getvalue() and b"Updater" not in file.getvalue()


@on_one_and_two_ranks("sharding=ddp", "sharding=zero3", "sharding=full", often=3)
def a_loop_that_goes_round_the_run_is_named(layout):
    is_wrong, (inputs, target) = layout in ("sharding=ddp", "sharding=zero3"), share(token_batches()[0])
    for call in ("loss.backward", "optimizer.step", "SGD.step"):
        with Training().start(layout) as run, warnings.catch_warnings(record=True, action="always") as said:  # noqa: SIM117
            with pytest.raises(RecipeError, match=rf"{call}\(\) goes round") if is_wrong else ExitStack():
                for _ in range(2):
                    if call == "loss.backward":
                        token_loss(run.model(inputs), target).backward()
                    (sgd(run.model.parameters()) if call == "SGD.step" else run.optimizer).step()
        assert [str(each.message).startswith(call) for each in said if "round" in str(each.message)] == [True] * (
            not is_wrong
        )


def test_a_gradient_penalty_is_no_misuse():
    with ExitStack() as stack, warnings.catch_warnings(action="error"):
        _, d, data = started_gan(stack, "sharding=none")
        for x, _ in d.microbatches(data[0][0]):
            (slope,) = torch.autograd.grad(d(x.requires_grad_()).sum(), x, create_graph=True)
            d.backward(slope.square().mean())
        assert d.update().grad_norm > 0


def test_a_scheduler_that_both_step_is_refused_before_its_rate_is_used():
    with Training(scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1)).start() as run:
        for batch in token_batches():
            run.step(*batch)
        run.scheduler.step()
        with pytest.raises(RecipeError, match="The loop steps StepLR"):
            run.step(*batch)
        assert run.steps == 4


test_on_two_ranks = two.as_test()
