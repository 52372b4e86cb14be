"""Detached outputs with their targets, cut and joined by rows, on which a loss can be called without the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from optforge.batches.micro_batches import MicroBatch, is_column, rows_of
from optforge.runtime.trees import map_tensors, tensors_in, with_tensors
from optforge.techniques.fusions.vocab_loss import LazyLogits


@dataclass(frozen=True)
class Part:
    output: Any
    micro_batch: MicroBatch
    learned: Sequence[bool]  # for each tensor of the output, whether it has a gradient

    @property
    def rows(self) -> int:
        return self.micro_batch.rows

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in tensors_in(self.output))

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether its first dimension is the samples, or the samples' positions one after another."""
        lengths = {t.shape[1] for t in tensors_in((self.micro_batch.inputs, self.micro_batch.target)) if t.ndim > 1}
        each = {1, *lengths, *(length - 1 for length in lengths)}
        return tensor.ndim > 0 and len(tensor) > 0 and any(len(tensor) == self.rows * size for size in each)

    def cut(self, start: int, stop: int) -> "Part":
        """The outputs are copied, so that they keep no graph and no other rows alive."""

        copies: dict[int, Tensor] = {}  # an output that is an input stays one

        def span(tensor: Tensor) -> slice:
            each = len(tensor) // self.rows
            return slice(start * each, stop * each)

        def view(tensor: Tensor) -> Tensor:
            return copies.setdefault(id(tensor), (tensor[span(tensor)] if self.has_rows(tensor) else tensor).detach())

        def copy(tensor: Tensor) -> Tensor:
            if isinstance(tensor, LazyLogits):
                return _logits(tensor, span(tensor) if self.has_rows(tensor) else slice(None))
            return copies[id(tensor)] if id(tensor) in copies else view(tensor).clone()

        inputs, target = (
            with_tensors(rows_of(tree, slice(start, stop), self.rows), map(view, tensors_in(tree)))
            for tree in (self.micro_batch.inputs, self.micro_batch.target)
        )
        with torch.no_grad():
            return Part(map_tensors(copy, self.output), MicroBatch(inputs, target), self.learned)

    def standing_in(self, other: MicroBatch, make: Callable[[Tensor, list[int]], Tensor] | None = None) -> "Part":
        """Outputs of the shapes that `other` will get. Those that the model only hands on are its real ones."""
        own, theirs = (tensors_in((each.inputs, each.target)) for each in (self.micro_batch, other))
        pairs = list(zip(own, theirs, strict=True))
        handed_on = {id(old): new for old, new in pairs}
        sizes = {(n, a): b for old, new in pairs for n, (a, b) in enumerate(zip(old.shape, new.shape, strict=True))}

        def fit(tensor: Tensor) -> Tensor:
            if id(tensor) in handed_on:
                return handed_on[id(tensor)].to(tensor.device, tensor.dtype, non_blocking=True)
            shape = [sizes.get(place, place[1]) for place in enumerate(tensor.shape)]
            if self.has_rows(tensor) and (0, len(tensor)) not in sizes:
                shape[0] = len(tensor) // self.rows * other.rows
            return (make or repeated_to)(tensor, shape)

        return Part(map_tensors(fit, self.output), other, self.learned)

    def portable(self) -> "Part":
        """For another rank. Of the inputs only the shapes are kept, and no view takes a larger tensor along."""
        shapes = [tensor.to("meta") for tensor in tensors_in(self.micro_batch.inputs)]
        output, target = map_tensors(lambda tensor: tensor.detach().clone(), (self.output, self.micro_batch.target))
        return Part(output, MicroBatch(shapes, target, in_rows=self.micro_batch.in_rows), self.learned)

    def padded_with_zeros(self) -> "Part":
        """As a later batch may be, whether zero stands for a mask's false or for a padding id."""

        def pad(tensor: Tensor) -> Tensor:
            if not self.has_rows(tensor):
                return tensor
            tensor = tensor.clone()
            has_positions = tensor.ndim > 1 and tensor.shape[1] > 1
            (tensor[:, tensor.shape[1] // 2 :] if has_positions else tensor[len(tensor) // 2 :]).zero_()
            return tensor

        return replace(self, micro_batch=replace(self.micro_batch, target=map_tensors(pad, self.micro_batch.target)))


def repeated_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    tensor = tensor.detach()
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def can_join(first: Part, second: Part) -> bool:
    def widths(part: Part) -> list[Any]:
        tensors = tensors_in((part.output, part.micro_batch.target))
        return [tensor.shape[1:] if part.has_rows(tensor) else tensor.shape for tensor in tensors]

    return widths(first) == widths(second)


def joined(parts: Sequence[Part]) -> Part:
    """Of the inputs only the number of rows is kept."""
    first = max(parts, key=lambda part: part.rows)  # with one row, a shared tensor looks like one for each sample

    def join(trees: Sequence[Any], model: Any) -> Any:
        if is_column(model, first.rows):
            return [entry for tree in trees for entry in tree]
        columns = zip(tensors_in(model), *map(tensors_in, trees), strict=True)
        whole = with_tensors(model, (torch.cat(rest) if first.has_rows(like) else like for like, *rest in columns))
        if isinstance(model, Mapping) and any(is_column(value, first.rows) for value in model.values()):
            return {key: join([tree[key] for tree in trees], value) for key, value in model.items()}
        return whole

    target = join([part.micro_batch.target for part in parts], first.micro_batch.target)
    rows = torch.empty(sum(part.rows for part in parts), 0, device="meta")
    return Part(join([part.output for part in parts], first.output), MicroBatch(rows, target), first.learned)


def _logits(lazy: LazyLogits, rows: slice) -> Tensor:
    """Those of a few rows, without computing the rest."""
    source = lazy.projection
    if source.was_computed:
        return lazy.computed()[rows].detach().clone()
    logits = source.logits_of(lazy.hidden[rows])
    return lazy.logit_transform.of(logits) if lazy.logit_transform else logits
