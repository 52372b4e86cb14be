"""Micro-batches and ranks are weighted so that the update is that of one big batch."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from optforge import RecipeError
from tests.helpers import BACK_ENDS, OnRanks, Training, share, small_gpt, token_batches, token_loss, vector_batches
from tests.training.test_any_model import Stack, regression

two = OnRanks(2, thorough_values=["zero1"])  # ZeRO-1 runs nearly the same code as ZeRO-2.


def long_and_short():
    """Samples with 10, no, 100 and no labels."""
    tokens = torch.randint(67, (4, 101), generator=torch.Generator().manual_seed(0))
    kept = torch.tensor([[10], [0], [100], [0]])
    return [(tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(100) >= kept, -100))] * 2


def hand_masked_loss(logits, target):
    losses = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none")
    return losses.sum() / (target != -100).sum()


@two.case(BACK_ENDS, ["null", 1])
def short_sequences_and_empty_pieces(sharding, micro_batch):
    for loss_fn in (token_loss, hand_masked_loss):
        training = Training(model=lambda: small_gpt(context=100), batches=long_and_short, loss_fn=loss_fn)
        training.check(f"sharding={sharding}", f"micro_batch={micro_batch}")


def class_batches():
    return [(inputs, target.argmax(1)) for inputs, target in vector_batches()]


WEIGHTS = torch.tensor([1.0, 5, 0.2, 3, 1, 9])
CRITERIA = {
    "class weights": nn.CrossEntropyLoss(weight=WEIGHTS),
    "ignore_index": nn.CrossEntropyLoss(ignore_index=2),
    "smoothing": nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1),
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "partial": functools.partial(F.cross_entropy, ignore_index=2),
    "hidden ignore_index": lambda output, target: F.cross_entropy(output, target, ignore_index=2),
    "hidden weights": lambda output, target: 2 * F.cross_entropy(output, target, weight=WEIGHTS),
    "hidden sum": lambda output, target: F.cross_entropy(output, target, reduction="sum"),
}


@two.case(CRITERIA, [False, True])
def criteria_are_counted_by_their_own_rules(name, own_loop):
    training = regression(
        Stack, batches=class_batches, loss_fn=CRITERIA[name], optimizer=lambda w: torch.optim.SGD(w, 0.01)
    )
    training.check("sharding=ddp", "micro_batch=1", own_loop=own_loop)


@pytest.mark.parametrize("name", CRITERIA)
def test_evaluation_counts_by_the_same_rules(name):
    inputs, target = class_batches()[0]
    with regression(Stack, loss_fn=CRITERIA[name]).start("micro_batch=3") as run:
        torch.testing.assert_close(run.evaluate([(inputs, target)]).loss, CRITERIA[name](run.model(inputs), target))


def test_count_fn_overrides_the_count():
    def positive_only(output, target):
        return (output - target)[target > 0].square().mean()

    training = regression(Stack, loss_fn=positive_only, options={"count_fn": lambda _, target: (target > 0).sum()})
    training.check("micro_batch=3")


def test_split_fn_cuts_another_dimension():
    def split(inputs, target, size):
        return zip(inputs.split(size, 1), target.split(size, 1), strict=True)

    def batches():
        return [(inputs[None], target[None]) for inputs, target in vector_batches()]

    regression(Stack, batches=batches, options={"split_fn": split}).check("micro_batch=3")


@two.case(BACK_ENDS)
def a_short_last_window_of_batches(sharding):
    batches = token_batches(5, size=2)
    merged = [tuple(torch.cat(part) for part in zip(*window, strict=True)) for window in (batches[:4], batches[4:])]
    with Training().start(f"sharding={sharding}") as run:
        for index, batch in enumerate(batches):
            for inputs, target in run.microbatches(*share(batch)):
                run.backward(token_loss(run(inputs), target))
            if index >= 3:
                run.update()
        torch.testing.assert_close(
            run.state_dict(), Training(batches=lambda: merged).plain().weights, atol=1e-5, rtol=0
        )


@two.case(BACK_ENDS)
def gradients_are_summed_in_fp32(sharding):
    inputs = torch.tensor([256.0] + [0.25] * 127)[:, None]
    training = regression(lambda: nn.Linear(1, 1, bias=False), loss_fn=lambda y, _: y.float().mean())
    with training.start(f"sharding={sharding}", "precision=bf16", "micro_batch=1") as run:
        assert run.step(share(inputs)).grad_norm.item() == pytest.approx(inputs.mean().item(), rel=1e-5)
        assert run.applied["dtypes"]["gradient_sums"] == "float32"


def test_inputs_may_be_a_tuple_or_a_mapping():
    class Two(Stack):
        def forward(self, x, shift, scale=1.0, ids=None):
            assert ids is None or len(ids) == len(x)
            return super().forward(x + shift) * scale

    shift = torch.ones(1, 6)
    for pack in (lambda x: (x, shift), lambda x: {"shift": shift, "x": x, "scale": 2.0, "ids": list("abcdefgh")}):
        regression(Two, batches=lambda pack=pack: [(pack(x), y) for x, y in vector_batches()]).check("micro_batch=3")


def test_results_are_detached_tensors_with_the_metrics():
    inputs, target = vector_batches()[0]
    training = regression(Stack, loss_fn=lambda y, t: (F.mse_loss(y, t), {"mean": t.mean(), "one": 1}))
    with training.start("micro_batch=3") as run:
        result = run.step(inputs, target)
    assert not any(value.requires_grad for value in (result.loss, result.grad_norm, *result.metrics.values()))
    torch.testing.assert_close(result.metrics, {"mean": target.mean(), "one": torch.tensor(1.0)})


def forgets_backward(run, batch):
    for inputs, target in run.microbatches(*batch):
        F.mse_loss(run(inputs), target).backward()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run, batch: run.update(), "after the whole loop"),
        (lambda run, batch: run.backward(run(batch[0]).sum()), "once for each piece"),
        (forgets_backward, "not loss.backward"),
        (lambda run, batch: run.step(batch[0], batch[1][:5]), "8 and of 5"),
        (lambda run, batch: run.step(batch[0][:0], batch[1][:0]), "empty on every rank"),
        (lambda run, batch: run.evaluate([]), "no batch"),
    ],
)
def test_misuse_is_named_and_leaves_no_trace(misuse, message):
    training = regression(Stack)
    with training.start("micro_batch=3") as run:
        with pytest.raises(RecipeError, match=message):
            misuse(run, vector_batches()[0])
        for batch in vector_batches():
            run.step(*batch)
        torch.testing.assert_close(run.state_dict(), training.plain().weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("loss_fn", "message"), [(None, "no loss"), (nn.MSELoss(reduction="none"), r"shape \(8, 6\)")])
def test_a_missing_or_unreduced_loss_is_named(loss_fn, message):
    with pytest.raises(RecipeError, match=message):
        regression(Stack, loss_fn=loss_fn).under()


test_on_two_ranks = two.as_test()
