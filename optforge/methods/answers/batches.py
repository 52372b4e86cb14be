"""A sample of two answers, and the batch of such samples.

A batch has the shape (samples, 2, tokens), so that no split over micro-batches or ranks parts two answers. Only then
do they become neighbouring rows. With "." for padding, and capitals for the tokens that are predicted:

    sample 0    p r o m p t A B C        These are ordinary rows, which any model takes. Unpadding sees that the
                p r o m p t D . .        second row begins like the first, and computes that part once.
    sample 1    a s k E F . . . .
                a s k G H I J . .
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optforge.batches.counts import Count, Counts
from optforge.batches.micro_batches import MicroBatch
from optforge.data.samples import Batch, Sample, padded
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Interface
from optforge.losses.builtin import token_and_balancing_loss, token_loss
from optforge.losses.method_loss import MethodLoss
from optforge.methods.method import Method
from optforge.models.bundle import ModelBundle
from optforge.recipe.data import DataSettings
from optforge.recipe.job import Job
from optforge.runtime.trees import map_tensors
from optforge.techniques.fusions.logprobs import token_logprobs

Tokens = tuple[np.ndarray, np.ndarray]  # The ids and the labels of one answer with its prompt.


@dataclass(frozen=True)
class TwoAnswers(Method):
    """A method whose samples have two answers. It learns without dropout, since it compares their scores."""

    has_dropout = False
    rows_per_sample = 2

    def check(self, job: Job) -> None:
        if job.recipe.pipeline.is_on:
            raise RecipeError(
                f"method={job.method.kind} runs the model outside a pipeline's schedule. Use pipeline=none, and "
                "sharding=full or tensor_parallel for a model that does not fit one GPU."
            )
        if job.data.kind == "custom":
            raise RecipeError(f"method={job.method.kind} reads preference data itself. Use data=text data.path=FILE.")

    def for_data(self, settings: DataSettings, interface: Interface) -> tuple[DataSettings, Interface]:
        return replace(settings, preferred=True), interface

    def from_random_tokens(self, sample: Sample) -> Sample:
        """The two answers have only their first token in common, so an estimate is of the costliest pair."""
        second_ids = np.concatenate([sample.ids[:1], sample.ids[:0:-1]])
        second = Sample(second_ids, np.append(second_ids[1:], sample.labels[-1]))
        return as_pair(sample, second)


def as_pair(chosen: Sample, rejected: Sample) -> Sample:
    """Joins two answers into one sample. If `seq_len` has cut off all of either, the sample has no labels."""
    uncut_length = max(side.uncut_length or len(side.ids) for side in (chosen, rejected))
    labels = chosen.labels if rejected.learned_tokens else np.full_like(chosen.labels, IGNORE)
    extra = {"rejected_ids": rejected.ids, "rejected_labels": rejected.labels}
    return Sample(chosen.ids, labels, extra, uncut_length)


def sides_of_pair(sample: Sample) -> tuple[Tokens, Tokens]:
    """Returns the two answers that `as_pair` has joined."""
    return (sample.ids, sample.labels), (sample.extra["rejected_ids"], sample.extra["rejected_labels"])


def two_answer_batch(sides: Sequence[tuple[Tokens, Tokens]], interface: Interface, seq_len: int) -> Batch:
    """Returns the inputs, and a target with the `labels`. Each tensor is (samples, 2, tokens)."""
    rows = [side for both in sides for side in both]
    input_ids = padded([ids for ids, _ in rows], interface.pad_id, seq_len, interface.has_fixed_shapes)
    labels = padded([labels for _, labels in rows], IGNORE, seq_len, interface.has_fixed_shapes)
    inputs: Any = input_ids  # A causal model never attends to the padding on its right.
    if interface.needs_mask:
        lengths = torch.tensor([len(ids) for ids, _ in rows])
        inputs = {
            "input_ids": input_ids,
            "attention_mask": (torch.arange(input_ids.shape[1]) < lengths[:, None]).long(),
        }
    return map_tensors(lambda tensor: tensor.unflatten(0, (-1, 2)), (inputs, {"labels": labels}))


def stacked_extra(samples: Sequence[Sample], name: str) -> Tensor:
    """Returns one of the samples' `extra` arrays, which is as long in each, as (samples, length)."""
    return torch.from_numpy(np.stack([sample.extra[name] for sample in samples]))


class TwoAnswerLoss(MethodLoss):
    """A mean over samples of two rows each. In the target, what is by token is (rows, tokens) after `as_rows`."""

    shares_prefixes = True

    def count(self, inputs: Any, target: Mapping[str, Tensor]) -> Count | Counts:
        return len(target["labels"])

    def as_rows(self, micro_batch: MicroBatch) -> MicroBatch:
        def flattened(tensor: Tensor) -> Tensor:
            return tensor.flatten(0, 1) if tensor.ndim == 3 else tensor

        inputs, target = map_tensors(flattened, (micro_batch.inputs, micro_batch.target))
        return replace(micro_batch, inputs=inputs, target=target)


def balancing_weight(bundle: ModelBundle, kind: str) -> float:
    """Returns the weight of a mixture's load-balancing loss, or zero. It refuses a model that predicts no tokens."""
    loss_fn = bundle.loss_fn
    if isinstance(loss_fn, functools.partial) and loss_fn.func is token_and_balancing_loss:
        return loss_fn.args[0]
    if bundle.interface.objective != "causal":
        raise RecipeError(f"method={kind} trains a causal language model. Use one, with model.head=causal.")
    if loss_fn is not token_loss:
        raise RecipeError(f"method={kind} has a loss of its own. Drop model.loss.")
    return 0.0


def logprobs_of(output: Any, target: Mapping[str, Tensor]) -> Tensor:
    """Returns the log-probability of each label, as (rows, tokens)."""
    return token_logprobs(getattr(output, "logits", output), target["labels"])


def answer_logprobs(output: Any, target: Mapping[str, Tensor]) -> Tensor:
    """Returns the log-probability of each row's answer, as (rows,)."""
    return logprobs_of(output, target).sum(1)


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """Returns the figures that every method on pairs logs, from the rewards of each pair's two answers."""
    chosen = chosen.detach()
    rejected = rejected.detach()
    return {
        "reward_chosen": chosen.mean(),
        "reward_rejected": rejected.mean(),
        "reward_margin": (chosen - rejected).mean(),
        "accuracy": (chosen > rejected).float().mean(),
    }
