"""Splits one rank's batch into micro-batches, each with the count that will weight its loss."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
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
from optforge.batches.media import MediaRows, MediaTokens, media_in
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
        media_tokens: The model's image and video tokens, by which a batch's images follow their samples.
    """

    micro_batch: int | Sizer | None
    loss_fn: Any
    count_fn: CountFn | None
    split_fn: SplitFn | None
    shifts_labels: bool
    depth: int = 1
    media_tokens: MediaTokens = field(default_factory=dict)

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

        batch = SlicedBatch(inputs, target, self.media_tokens)
        batch.check_rows()
        return [batch.take(slice(start, start + size)) for start in range(0, samples, size)]


class SlicedBatch:
    """A batch from which some samples can be taken, each with its own images.

    Args:
        inputs: The model's arguments.
        target: The loss function's second argument.
        media_tokens: The result of `media_tokens_of` for the model.
    """

    def __init__(self, inputs: Any, target: Any, media_tokens: MediaTokens) -> None:
        self.size = samples_in(inputs, target)
        self._target = target
        self._positions = _positions_by_axis(inputs)
        # A model with no image token, such as CLIP, has one image for each sample.
        media = media_in(inputs) if media_tokens else {}
        self._media = MediaRows(inputs, media_tokens) if media else None
        self._inputs = _without(inputs, [*media, *self._positions])

    def check_rows(self) -> None:
        """Refuses a batch with a tensor that has neither a row for each sample nor one row for all."""
        for tensor in tensors_in((self._inputs, self._target)):
            if tensor.ndim and len(tensor) not in (1, self.size):
                raise RecipeError(
                    f"micro_batch cuts the first dimension, but the batch has tensors of {self.size} and of "
                    f"{len(tensor)} rows. Pass split_fn(inputs, target, micro_batch) to apply_recipe, or use "
                    "micro_batch=null."
                )

    def take(self, rows: slice | list[int]) -> tuple[Any, Any]:
        """Returns the inputs and the target of some samples. A slice gives views, and a list gives copies."""
        inputs = rows_of(self._inputs, rows, self.size)
        if self._positions:
            inputs = inputs | {name: positions[:, rows] for name, positions in self._positions.items()}
        if self._media:
            inputs = inputs | self._media.take(range(self.size)[rows] if isinstance(rows, slice) else rows)
        return inputs, rows_of(self._target, rows, self.size)


def micro_batch_size(setting: int | None, samples: int, depth: int) -> int:
    """Returns the samples in a micro-batch, from the recipe's `setting`, a batch's `samples` and the stages."""
    if setting:
        return setting
    if depth == 1:
        return samples
    return math.ceil(samples / (_MICRO_BATCHES_PER_STAGE * depth))


def samples_in(inputs: Any, target: Any) -> int:
    """Returns the number of samples in a batch. A tensor of one row may be shared by all, so it does not decide."""
    for tensor in tensors_in((by_sample(inputs), target)):
        if tensor.ndim and len(tensor) != 1:
            return len(tensor)
    return 1


def by_sample(inputs: Any) -> Any:
    """Returns the inputs without those whose first dimension need not be the samples, such as a chat's images."""
    return _without(inputs, [*media_in(inputs), *_positions_by_axis(inputs)])


def rows_of(tree: Any, rows: slice | list[int], size: int) -> Any:
    """Returns these `rows` of everything in `tree` that has an entry for each of the `size` samples."""

    def cut(tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.ndim and len(tensor) == size else tensor

    def cut_column(column: list[Any]) -> list[Any]:
        return column[rows] if isinstance(rows, slice) else [column[row] for row in rows]

    if is_column(tree, size):
        return cut_column(tree)
    if isinstance(tree, Mapping):
        tree = {key: cut_column(value) if is_column(value, size) else value for key, value in tree.items()}
    return map_tensors(cut, tree)


def is_column(value: object, size: int) -> bool:
    """Returns whether `value` is a plain list with an entry for each of `size` samples, such as their texts."""
    return isinstance(value, list) and len(value) == size and not tensors_in(value)


def _positions_by_axis(inputs: Any) -> dict[str, Tensor]:
    """Returns the position_ids of multimodal rotary embeddings, whose shape is (axes, samples, tokens)."""
    if not isinstance(inputs, Mapping):
        return {}
    positions = inputs.get("position_ids")
    input_ids = inputs.get("input_ids")
    if isinstance(positions, Tensor) and isinstance(input_ids, Tensor) and positions.shape[1:] == input_ids.shape:
        return {"position_ids": positions}
    return {}


def _without(inputs: Any, names: list[str]) -> Any:
    return {name: value for name, value in inputs.items() if name not in names} if names else inputs
