"""Cuts a rank's batch into micro-batches, and says how many items each one's loss averages."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.interface import IGNORE
from optforge.runtime.trees import map_tensors, tensors_in

CountFn = Callable[[Any, Any], float | Tensor]
SplitFn = Callable[[Any, Any, int], Iterable[tuple[Any, Any]]]

_PIECES_A_STAGE = 4  # with no micro_batch, since a pipeline with one piece would idle most of the time


@dataclass(frozen=True)
class Piece:
    inputs: Any
    target: Any
    count: float | Tensor  # a tensor if the labels are on a GPU, where reading it would make the host wait
    nominal: float  # the count, or a stand-in of the same size that the host knows
    padding: bool = False

    def to(self, device: torch.device, floats: torch.dtype | None = None) -> "Piece":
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
        return Piece(inputs, map_tensors(move, self.target), self.count, self.nominal, self.padding)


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
    reads_on_host: bool = True  # false for a captured step

    def __call__(self, inputs: Any, target: Any) -> list[Piece]:
        if inputs is None or samples_in(inputs, target) == 0:
            return []
        return [self._piece(*pair) for pair in self._split(inputs, target)]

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

    def _piece(self, inputs: Any, target: Any) -> Piece:
        count, most = (
            (self.count_fn(inputs, target), samples_in(inputs, target))
            if self.count_fn
            else self._count(inputs, target)
        )
        if isinstance(count, Tensor) and not (count.is_cpu and self.reads_on_host):
            return Piece(inputs, target, count, most)
        return Piece(inputs, target, float(count), float(count))

    def _count(self, inputs: Any, target: Any) -> tuple[float | Tensor, int]:
        labels, samples = target, samples_in(inputs, target)
        if target is None and isinstance(inputs, Mapping) and isinstance(inputs.get("labels"), Tensor):
            labels = inputs["labels"][..., 1:] if self.shifts_labels else inputs["labels"]
            labels = inputs["shift_labels"] if inputs.get("shift_labels") is not None else labels
        if not isinstance(labels, Tensor):
            return samples, samples
        criterion = type(self.loss_fn).__module__ == nn.modules.loss.__name__
        if labels.is_floating_point():
            if isinstance(self.loss_fn, nn.CrossEntropyLoss):  # class probabilities
                samples = labels.numel() // labels.shape[min(1, labels.ndim - 1)]
            elif criterion and self._setting("reduction") == "mean":
                samples = labels.numel()
            return samples, samples
        if isinstance(self.loss_fn, nn.CTCLoss | nn.MultiLabelMarginLoss):
            return samples, samples
        ignored = self._setting("ignore_index")
        kept = labels.long() != (IGNORE if ignored is None else ignored)
        weights = self._setting("weight")
        if isinstance(self.loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) and weights is not None:
            return (weights[(labels * kept).to(weights.device)] * kept.to(weights.device)).sum(), labels.numel()
        return kept.sum(), labels.numel()

    def _setting(self, name: str) -> Any:
        if isinstance(self.loss_fn, functools.partial):
            return self.loss_fn.keywords.get(name)
        return getattr(self.loss_fn, name, None)


def micro_batch_size(setting: int | None, samples: int, depth: int) -> int:
    return setting or (samples if depth == 1 else -(-samples // (_PIECES_A_STAGE * depth)))


def samples_in(inputs: Any, target: Any) -> int:
    sizes = [len(tensor) for tensor in tensors_in((inputs, target)) if tensor.ndim]
    return next((size for size in sizes if size != 1), 1)  # a tensor of one row is shared by the samples


def rows_of(tree: Any, rows: slice, size: int) -> Any:
    if isinstance(tree, Mapping):  # may hold a list with an entry for each sample, such as texts or ids
        tree = {key: value[rows] if _is_column(value, size) else value for key, value in tree.items()}
    elif _is_column(tree, size):
        return tree[rows]
    return map_tensors(lambda tensor: tensor[rows] if tensor.ndim and len(tensor) == size else tensor, tree)


def _is_column(value: Any, size: int) -> bool:
    return isinstance(value, list) and len(value) == size and not tensors_in(value)
