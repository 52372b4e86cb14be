"""Splits one rank's batch into micro-batches, each with the count that will weight its loss."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from optforge.batches.counts import (
    Count,
    CountFn,
    Counts,
    call_count_fn,
    count_fn_of,
    label_positions,
    labels_of,
    loss_setting,
    valid_labels,
)
from optforge.errors import RecipeError
from optforge.runtime.trees import map_tensors, tensors_in

SplitFn = Callable[[Any, Any, int], Iterable[tuple[Any, Any]]]

# A pipeline with one micro-batch would idle most of the time, so it splits the batch even if `micro_batch` is null.
_MICRO_BATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class MicroBatch:
    """What one forward and backward pass runs on.

    Attributes:
        inputs: The model's arguments: a tensor, a tuple, or a mapping of keyword arguments.
        target: The loss function's second argument.
        count: How many items the loss averages, if that is stated. None leaves it to be inferred.
        tokens: How many labels it has, ignored ones included, or else how many samples. It follows from the shapes,
            so the host knows it without waiting for the device.
        is_padding: Whether it is a repeat that this rank runs only to keep up with the others. Its weight is zero.
        in_rows: Whether it is some rows of the batch. False if a `split_fn` has cut another dimension.
    """

    inputs: Any
    target: Any
    count: Count | Counts | None = None
    tokens: float = 1
    is_padding: bool = False
    in_rows: bool = True

    @functools.cached_property
    def rows(self) -> int:
        """The number of samples."""
        return samples_in(self.inputs, self.target)

    def to(self, device: torch.device, floats: torch.dtype | None = None) -> "MicroBatch":
        """Returns a copy on `device`. Floating-point inputs are cast to `floats`; targets and labels are not."""

        def move(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
            dtype = dtype if tensor.is_floating_point() else None
            return tensor.to(device, dtype, non_blocking=device.type == "cuda")

        move_and_cast = functools.partial(move, dtype=floats)
        if isinstance(self.inputs, Mapping) and floats:
            inputs = {}
            for name, value in self.inputs.items():
                inputs[name] = map_tensors(move if name == "labels" else move_and_cast, value)
        else:
            inputs = map_tensors(move_and_cast, self.inputs)
        target = map_tensors(move, self.target)
        count = map_tensors(move, self.count)
        return MicroBatch(inputs, target, count, self.tokens, self.is_padding, self.in_rows)


class Sizer(Protocol):
    """Chooses the size of the micro-batches for each batch, as under `micro_batch=auto`."""

    last: int | None  # The most samples in a micro-batch of the latest batch.

    def __call__(self, inputs: Any, target: Any) -> int:
        """Returns the size for this batch."""

    def halve(self, inputs: Any, target: Any) -> bool:
        """Halves the size after this batch ran out of memory. Returns False if it cannot get any smaller."""


@dataclass
class Splitter:
    """Turns a batch into micro-batches.

    Attributes:
        micro_batch: The samples in each, or a `Sizer` that chooses them. None keeps the batch in one piece.
        loss_fn: The run's loss, or None if the model computes it.
        count_fn: The user's, which states the count of each micro-batch.
        split_fn: The user's, which replaces the cut along the first dimension.
        shifts_labels: Whether the model is a causal one, which predicts every label but the first.
        depth: The number of pipeline stages.
    """

    micro_batch: int | Sizer | None
    loss_fn: Any
    count_fn: CountFn | None
    split_fn: SplitFn | None
    shifts_labels: bool
    depth: int = 1

    def __call__(self, inputs: Any, target: Any, *, for_own_loop: bool = False) -> list[MicroBatch]:
        """Returns the micro-batches, which are still where the batch was. An empty batch gives none.

        A loop of the user's own may compute another loss than `loss_fn`, so with `for_own_loop` the count that
        `loss_fn` states for itself is not used.
        """
        if inputs is None or samples_in(inputs, target) == 0:
            return []
        count_fn = self.count_fn
        if count_fn is None and not for_own_loop:
            count_fn = count_fn_of(self.loss_fn)

        micro_batches = []
        for own_inputs, own_target in self._split(inputs, target):
            count = call_count_fn(count_fn, own_inputs, own_target) if count_fn else None
            labels = labels_of(own_inputs, own_target, self.shifts_labels)
            tokens = label_positions(labels, self.loss_fn) or samples_in(own_inputs, own_target)
            micro_batches.append(MicroBatch(own_inputs, own_target, count, tokens))

        if self.split_fn and sum(micro_batch.rows for micro_batch in micro_batches) != samples_in(inputs, target):
            return [replace(micro_batch, in_rows=False) for micro_batch in micro_batches]
        return micro_batches

    @property
    def states_counts(self) -> bool:
        """Whether every micro-batch for `loss_fn` comes with its count."""
        return self.count_fn is not None or count_fn_of(self.loss_fn) is not None

    def sums_loss(self) -> bool:
        """Returns whether `loss_fn` says of itself that it is a sum, as `reduction="sum"` does."""
        return loss_setting(self.loss_fn, "reduction") == "sum"

    def count_labels(self, micro_batch: MicroBatch) -> Count:
        """Guesses a count from the data: the valid labels, or what a torch criterion averages, or the samples."""
        labels = labels_of(micro_batch.inputs, micro_batch.target, self.shifts_labels)
        positions = label_positions(labels, self.loss_fn)
        if labels is None or not positions:
            return micro_batch.rows
        if labels.is_floating_point():
            return positions
        return valid_labels(labels, loss_setting(self.loss_fn, "ignore_index"))

    def _split(self, inputs: Any, target: Any) -> Iterable[tuple[Any, Any]]:
        if self.micro_batch is None and self.depth == 1:
            return [(inputs, target)]
        samples = samples_in(inputs, target)
        setting = self.micro_batch(inputs, target) if callable(self.micro_batch) else self.micro_batch
        size = micro_batch_size(setting, samples, self.depth)
        if self.split_fn:
            return self.split_fn(inputs, target, size)
        if samples <= size:
            return [(inputs, target)]

        for tensor in tensors_in((inputs, target)):
            if tensor.ndim and len(tensor) not in (1, samples):
                raise RecipeError(
                    f"micro_batch cuts the first dimension, but the batch has tensors of {samples} and of "
                    f"{len(tensor)} rows. Pass split_fn(inputs, target, micro_batch) to apply_recipe, or use "
                    "micro_batch=null."
                )
        pairs = []
        for start in range(0, samples, size):
            rows = slice(start, start + size)
            pairs.append((rows_of(inputs, rows, samples), rows_of(target, rows, samples)))
        return pairs


def micro_batch_size(setting: int | None, samples: int, depth: int) -> int:
    """Returns the samples in a micro-batch, from the recipe's `setting`, a batch's `samples` and the stages."""
    if setting:
        return setting
    if depth == 1:
        return samples
    return math.ceil(samples / (_MICRO_BATCHES_PER_STAGE * depth))


def samples_in(inputs: Any, target: Any) -> int:
    """Returns the number of samples in a batch. A tensor of one row may be shared by all, so it does not decide."""
    for tensor in tensors_in((inputs, target)):
        if tensor.ndim and len(tensor) != 1:
            return len(tensor)
    return 1


def rows_of(tree: Any, rows: slice, size: int) -> Any:
    """Returns these `rows` of everything in `tree` that has an entry for each of the `size` samples."""

    def cut(tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.ndim and len(tensor) == size else tensor

    if is_column(tree, size):
        return tree[rows]
    if isinstance(tree, Mapping):
        tree = {key: value[rows] if is_column(value, size) else value for key, value in tree.items()}
    return map_tensors(cut, tree)


def is_column(value: object, size: int) -> bool:
    """Returns whether `value` is a plain list with an entry for each of `size` samples, such as their texts."""
    return isinstance(value, list) and len(value) == size and not tensors_in(value)
