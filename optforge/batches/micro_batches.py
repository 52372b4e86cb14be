"""Cuts a rank's batch into micro-batches, and counts their labels."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.interface import IGNORE
from optforge.runtime.trees import map_tensors, tensors_in

Count = float | Tensor  # a tensor is never read, since the host would wait for it
Counts = Mapping[str, Count | None]  # for each term of the loss; None for a sum
CountFn = Callable[[Any, Any], Count | Counts]
SplitFn = Callable[[Any, Any, int], Iterable[tuple[Any, Any]]]

_MICRO_BATCHES_A_STAGE = 4  # with no micro_batch, since a pipeline with one micro-batch would idle most of the time


@dataclass(frozen=True)
class MicroBatch:
    inputs: Any
    target: Any
    count: Count | Counts | None = None  # what count_fn says
    nominal: float = 1  # about as large as the count, and known from the shapes
    padding: bool = False
    in_rows: bool = True  # false if split_fn has cut another dimension than the first

    @functools.cached_property
    def rows(self) -> int:
        return samples_in(self.inputs, self.target)

    def to(self, device: torch.device, floats: torch.dtype | None = None) -> "MicroBatch":
        """`floats` is the dtype that floating-point inputs are cast to; targets keep theirs."""

        def move(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
            dtype = dtype if tensor.is_floating_point() else None
            return tensor.to(device, dtype, non_blocking=device.type == "cuda")

        if isinstance(self.inputs, Mapping) and floats:
            inputs = {
                key: map_tensors(functools.partial(move, dtype=None if key == "labels" else floats), value)
                for key, value in self.inputs.items()
            }
        else:
            inputs = map_tensors(lambda tensor: move(tensor, floats), self.inputs)
        target, count = map_tensors(move, (self.target, self.count))
        return MicroBatch(inputs, target, count, self.nominal, self.padding, self.in_rows)


class Sizer(Protocol):
    """For micro_batch=auto."""

    last: int | None

    def __call__(self, inputs: Any, target: Any) -> int: ...

    def halve(self, inputs: Any, target: Any) -> bool: ...


@dataclass
class Splitter:
    micro_batch: int | Sizer | None
    loss_fn: Any
    count_fn: CountFn | None
    split_fn: SplitFn | None
    shifts_labels: bool
    depth: int = 1  # of the pipeline

    def __call__(self, inputs: Any, target: Any) -> list[MicroBatch]:
        if inputs is None or samples_in(inputs, target) == 0:
            return []
        micro_batches = [self._micro_batch(*pair) for pair in self._split(inputs, target)]
        if self.split_fn and sum(micro_batch.rows for micro_batch in micro_batches) != samples_in(inputs, target):
            return [replace(micro_batch, in_rows=False) for micro_batch in micro_batches]
        return micro_batches

    def sums_loss(self) -> bool:
        return self._setting("reduction") == "sum"

    def _split(self, inputs: Any, target: Any) -> Iterable[tuple[Any, Any]]:
        if self.micro_batch is None and self.depth == 1:
            return [(inputs, target)]
        size = samples_in(inputs, target)
        setting = self.micro_batch(inputs, target) if callable(self.micro_batch) else self.micro_batch
        each = micro_batch_size(setting, size, self.depth)
        if self.split_fn:
            return self.split_fn(inputs, target, each)
        if size <= each:
            return [(inputs, target)]
        for tensor in tensors_in((inputs, target)):
            if tensor.ndim and len(tensor) not in (1, size):
                raise RecipeError(
                    f"micro_batch cuts the first dimension, but the batch has tensors of {size} and of {len(tensor)} "
                    "rows. Pass split_fn(inputs, target, micro_batch) to apply_recipe, or use micro_batch=null."
                )
        starts = range(0, size, each)
        return [tuple(rows_of(part, slice(s, s + each), size) for part in (inputs, target)) for s in starts]  # type: ignore[misc]

    def _micro_batch(self, inputs: Any, target: Any) -> MicroBatch:
        count = self.count_fn(inputs, target) if self.count_fn else None
        for each in count.values() if isinstance(count, Mapping) else [count] if self.count_fn else []:
            if not is_count(each) and not (each is None and isinstance(count, Mapping)):
                raise RecipeError(
                    f"count_fn has to return one number, or {{name: number}}; it returned {described(each)}."
                )
        labels = self._labels(inputs, target)
        return MicroBatch(inputs, target, count, self._elements(labels) or samples_in(inputs, target))

    def count_labels(self, micro_batch: MicroBatch) -> Count:
        """The labels that are not ignored, or the elements that a torch criterion averages, or else the samples."""
        labels = self._labels(micro_batch.inputs, micro_batch.target)
        if labels is None or labels.is_floating_point() or not self._elements(labels):
            return self._elements(labels) or micro_batch.rows
        ignored = self._setting("ignore_index")
        return (labels.long() != (IGNORE if ignored is None else ignored)).sum()

    def _labels(self, inputs: Any, target: Any) -> Tensor | None:
        labels = target
        if target is None and isinstance(inputs, Mapping) and isinstance(inputs.get("labels"), Tensor):
            labels = inputs["labels"][..., 1:] if self.shifts_labels else inputs["labels"]
            labels = inputs["shift_labels"] if inputs.get("shift_labels") is not None else labels
        return labels if isinstance(labels, Tensor) else None

    def _elements(self, labels: Tensor | None) -> int | None:
        if labels is None or isinstance(self.loss_fn, nn.CTCLoss | nn.MultiLabelMarginLoss):
            return None
        if not labels.is_floating_point():
            return labels.numel()
        if isinstance(self.loss_fn, nn.CrossEntropyLoss):  # class probabilities
            return labels.numel() // labels.shape[min(1, labels.ndim - 1)]
        is_criterion = type(self.loss_fn).__module__ == nn.modules.loss.__name__
        return labels.numel() if is_criterion and self._setting("reduction") == "mean" else None

    def _setting(self, name: str) -> Any:
        if isinstance(self.loss_fn, functools.partial):
            return self.loss_fn.keywords.get(name)
        return getattr(self.loss_fn, name, None)


def is_count(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real) and float(value) >= 0


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return repr(value) if isinstance(value, Real) else type(value).__name__


def micro_batch_size(setting: int | None, samples: int, depth: int) -> int:
    return setting or (samples if depth == 1 else -(-samples // (_MICRO_BATCHES_A_STAGE * depth)))


def samples_in(inputs: Any, target: Any) -> int:
    sizes = [len(tensor) for tensor in tensors_in((inputs, target)) if tensor.ndim]
    return next((size for size in sizes if size != 1), 1)  # a tensor of one row is shared by the samples


def rows_of(tree: Any, rows: slice, size: int) -> Any:
    if isinstance(tree, Mapping):  # may hold a list with an entry for each sample, such as texts or ids
        tree = {key: value[rows] if is_column(value, size) else value for key, value in tree.items()}
    elif is_column(tree, size):
        return tree[rows]
    return map_tensors(lambda tensor: tensor[rows] if tensor.ndim and len(tensor) == size else tensor, tree)


def is_column(value: Any, size: int) -> bool:
    return isinstance(value, list) and len(value) == size and not tensors_in(value)
