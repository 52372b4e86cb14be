"""A split never changes the update: what couples the samples of a batch is made exact, or refused."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from optforge import RecipeError
from tests.helpers import (
    BACK_ENDS,
    SHARDINGS,
    OnRanks,
    Training,
    rank,
    share,
    small_gpt,
    token_batches,
    vector_batches,
    warns_if,
)

CACHED = "whole batch, by a gradient cache"


def info_nce(output, target):
    scores = F.normalize(output, dim=1) @ F.normalize(target, dim=1).T
    return F.cross_entropy(5 * scores, torch.arange(len(scores)))


def dice(output, target):
    predicted, wanted = output.sigmoid(), (target > 0).float()
    return 1 - 2 * (predicted * wanted).sum() / (predicted.sum() + wanted.sum())


def hardest_half(output, target):
    errors = (output - target).square().mean(1)
    return errors.topk(max(1, len(errors) // 2)).values.mean()


def normalised_advantages(output, target):
    rewards = target[:, 0]
    advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-3)
    return -(advantages * output.log_softmax(1)[:, 0]).mean()


def ranking(output, target):
    order = (target[:, :1] - target[:, 0]).sign()
    return F.softplus(-order * (output[:, :1] - output[:, 0])).mean()


def root_of_a_mean(output, target):
    return F.mse_loss(output, target).sqrt()


class WithTemperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, output, target):
        return F.cross_entropy(self.scale * output @ target.T, torch.arange(len(output)))


LOSSES = {
    loss.__name__: loss for loss in (info_nce, dice, hardest_half, normalised_advantages, ranking, root_of_a_mean)
}


def network(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(6, 6), middle(), nn.Linear(6, 6))


def training(loss, model=network, batches=vector_batches, **changes):
    return Training(model, batches, LOSSES.get(loss, loss), **changes)


def count_forward_passes(run):
    calls = []
    run.model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    return calls


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_coupled_loss_gives_the_update_of_the_whole_batch(loss, size):
    assert training(loss).check(f"micro_batch={size}").applied["loss_rule"] == CACHED


def test_only_a_coupled_loss_pays_for_a_second_pass():
    batch = vector_batches()[0]
    for loss, expected in ((F.mse_loss, [True] * 2), (dice, [False] * 2 + [True] * 2)):
        with training(loss).start("micro_batch=4") as run:
            run.step(*batch)
            calls = count_forward_passes(run)
            run.step(*batch)
        assert calls == expected


def test_both_passes_drop_the_same_units():
    outputs, states = [], []
    with training(dice, lambda: network(lambda: nn.Dropout(0.5))).start("micro_batch=4") as run:
        run.step(*vector_batches()[0])
        run.model.register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
        for _ in range(2):
            run.step(*vector_batches()[0])
            states.append(torch.get_rng_state())
    assert torch.equal(torch.cat(outputs[:2]), torch.cat(outputs[2:4]))
    assert not torch.equal(states[0], states[1])  # or every step would drop the same units


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_half_precision(precision):
    case = training(info_nce)
    outcome = case.under("micro_batch=3", f"precision={precision}")
    assert outcome.update_error(case.under(f"precision={precision}"), case.start_weights()) < 0.03


def test_a_coupled_loss_on_a_language_models_logits():
    def root_of_cross_entropy(logits, target):
        return F.cross_entropy(logits.flatten(0, 1), target.flatten()).sqrt()

    assert (
        Training(small_gpt, token_batches, root_of_cross_entropy).check("micro_batch=3").applied["loss_rule"] == CACHED
    )


def test_an_evaluation_is_that_of_whole_batches():
    case, batches = training(info_nce), vector_batches()
    with case.start("micro_batch=3") as run:
        run.step(*batches[0])
        expected = torch.stack([info_nce(run.model(inputs), target) for inputs, target in batches]).mean()
        assert run.evaluate(batches).loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_in_a_loop_of_the_users_own_it_is_refused_before_the_update(loss):
    case = training(loss)
    with case.start("micro_batch=4") as run:
        with pytest.raises(RecipeError, match="allow_resplit=true"):
            case._own_loop(run, vector_batches()[0])
        torch.testing.assert_close(run.state_dict(), case.start_weights())
    case.check("micro_batch=4", "allow_resplit=true", own_loop=True, pieces=2)
    case.check(own_loop=True)


def test_a_mean_over_items_that_the_outputs_select_is_not_taken_for_coupled():
    def mean_of_positive(output, target):
        chosen = output.detach() > 0
        total = torch.zeros(())
        total += ((output - target).square() * chosen).sum()
        return total / chosen.sum()

    training(mean_of_positive).check("micro_batch=4", own_loop=True)


def batch_norm_network():
    return network(lambda: nn.BatchNorm1d(6))


def test_batch_norm_over_micro_batches_is_refused_until_it_is_asked_for():
    case = training(F.mse_loss, batch_norm_network)
    with pytest.raises(RecipeError, match=r"1 is a BatchNorm.*allow_resplit=true"):
        case.under("micro_batch=4")
    case.check("micro_batch=4", "allow_resplit=true", pieces=2)
    case.check("micro_batch=8")
    training(F.mse_loss, lambda: batch_norm_network().eval()).check("micro_batch=4")


class NormThenActivation(nn.BatchNorm2d):
    """As timm's are."""

    def forward(self, inputs):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(inputs, *statistics, self.weight, self.bias, self.training, self.momentum).tanh()


NORMS = {
    "BatchNorm1d": lambda: nn.BatchNorm1d(6),
    "cumulative": lambda: nn.BatchNorm1d(6, momentum=None, affine=False),
    "SyncBatchNorm": lambda: nn.SyncBatchNorm(6),
    "subclass": lambda: nn.Sequential(nn.Unflatten(1, (2, 3, 1)), NormThenActivation(2), nn.Flatten()),
}


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, inputs):
        self.total += inputs.detach().sum()
        return inputs


two = OnRanks(2)


@two.case(LOSSES, ["ddp", "full micro_batch=3", "zero2 micro_batch=1", "zero3"], thorough=lambda a, b: a != "info_nce")
def a_coupled_loss(loss, sharding):
    assert training(loss).check(*f"sharding={sharding}".split()).applied["loss_rule"] == CACHED


@two.case([sharding for sharding in SHARDINGS if sharding != "hybrid"])
def the_first_try_leaves_no_gradient_behind(sharding):
    training(dice, batches=lambda: vector_batches(steps=1)).check(f"sharding={sharding}", "micro_batch=2")


@two.case([1, 2, 5])
def a_coupled_loss_on_few_or_uneven_samples(size):
    training(dice, batches=lambda: vector_batches(size=size)).check("sharding=ddp", "micro_batch=2")


@two.case(["ddp", "full"])
def a_loss_with_a_weight_of_its_own(sharding):
    scales = []
    for overrides in (None, (f"sharding={sharding}", "micro_batch=3")):
        loss = WithTemperature()
        case = training(loss, optimizer=lambda weights, loss=loss: torch.optim.SGD([*weights, loss.scale], 0.1))
        scales.append((case.under(*overrides) if overrides else case.plain(), loss.scale.item()))
    (plain, plain_scale), (found, scale) = scales
    found.assert_equals(plain)
    assert scale == pytest.approx(plain_scale) and scale != 2


@two.case()
def a_rank_that_has_run_out_of_data_joins_a_redone_step():
    case = training(dice, batches=lambda: vector_batches(steps=1))
    with case.start("sharding=ddp", "micro_batch=4") as run:
        if rank() == 0:
            run.step(*case.batches()[0])
        with warns_if(rank() == 1, "Rank 1 is at run.state_dict while others still train"):
            torch.testing.assert_close(run.state_dict(), case.plain().weights)


@two.case(NORMS, BACK_ENDS, thorough=lambda norm, sharding: norm != "BatchNorm1d" and sharding != "ddp")
def batch_norm_takes_the_statistics_of_all_ranks(norm, sharding):
    found = training(F.mse_loss, lambda: network(NORMS[norm]), lambda: vector_batches(size=7)).under(
        f"sharding={sharding}"
    )
    plain_norm = NORMS["BatchNorm1d" if norm == "SyncBatchNorm" else norm]
    found.assert_equals(training(F.mse_loss, lambda: network(plain_norm), lambda: vector_batches(size=7)).plain())


@two.case()
def batch_norm_with_a_rank_that_has_no_samples():
    case = training(F.mse_loss, batch_norm_network)
    with case.start("sharding=ddp") as run:
        for batch in case.batches():
            run.step(*(batch if rank() else (None, None)))
        torch.testing.assert_close(run.state_dict(), case.plain().weights)


@two.case()
def a_buffer_that_differs_between_ranks_is_refused():
    case = training(F.mse_loss, lambda: network(RunningSum))
    with case.start("sharding=ddp") as run, pytest.raises(RecipeError, match=r"buffer 1\.total .*allow_resplit=true"):
        run.step(*share(vector_batches()[0]))
    assert case.under("sharding=ddp", "allow_resplit=true").losses == pytest.approx(case.plain().losses)


@two.case()
def a_coupled_loss_in_a_loop_of_the_users_own_is_refused():
    with pytest.raises(RecipeError, match="couples its samples"):
        training(info_nce).under("sharding=ddp", own_loop=True)


@two.case(["full", "zero3", "pipeline"])
def saving_a_part_of_the_weights_as_the_model_is_refused(layout):
    overrides = ("pipeline=1f1b", "pipeline.stages=2") if layout == "pipeline" else (f"sharding={layout}",)
    with Training().start(*overrides) as run:
        run.step(*share(token_batches()[0], run))
        with run.gathered() as whole:
            torch.testing.assert_close(whole.state_dict(), run.state_dict())
    for module in (run.model, run.model.h[0]):
        with pytest.raises(RecipeError, match=r"run\.state_dict\(\)"):
            torch.save(module.state_dict(), io.BytesIO())


test_on_two_ranks = two.as_test()
