"""Calls the loss function, and keeps what it takes to tell the terms of its result apart."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optforge.batches.micro_batches import described
from optforge.errors import RecipeError
from optforge.interface import IGNORE
from optforge.losses.infer.private_autograd import Node
from optforge.runtime import private
from optforge.runtime.trees import map_tensors, tensors_in, with_tensors
from optforge.techniques.fusions.vocab_loss import LazyLogits

_JOINS = {"add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "stack"}


@dataclass(frozen=True)
class Scored:
    loss: Tensor
    metrics: dict[str, Any] = field(default_factory=dict)
    named: dict[str, Tensor] | None = None  # the terms, if the user has stated them
    outputs: Collection[Node] = ()  # where the loss's own graph begins
    values: Mapping[Node, Tensor] = field(default_factory=dict)  # of the scalars that were added up


def score(output: Any, target: Any, loss_fn: Any, keeps_values: bool = False) -> Scored:
    if loss_fn is None:
        loss: Any = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not _is_scalar(loss):
            raise RecipeError(
                f"The model returned no loss (got {described(loss)}). Pass loss_fn to apply_recipe, or pass labels."
            )
        balancing = output.get("aux_loss") if isinstance(output, Mapping) else None
        metrics = {"balancing_loss": balancing.detach()} if _is_scalar(balancing) else {}  # type: ignore[union-attr]
        return replace(as_scored(loss), metrics=metrics)
    with (addends := _Addends()) if keeps_values else nullcontext():
        value = loss_fn(output, target)
    loss, metrics = value if isinstance(value, tuple) and len(value) == 2 else (value, {})
    if not is_loss(loss) or not isinstance(metrics, Mapping):
        raise RecipeError(
            f"loss_fn has to return a mean or a sum, or (loss, {{name: mean}}); it returned {described(loss)}."
        )
    scored = as_scored(loss)
    values = {**addends.values, scored.loss.grad_fn: scored.loss} if keeps_values else {}
    return Scored(scored.loss, dict(metrics), scored.named, _nodes_of(output), values)


def is_loss(value: Any) -> bool:
    return bool(value) and all(map(_is_scalar, value.values())) if isinstance(value, Mapping) else _is_scalar(value)


def as_scored(loss: Tensor | Mapping[str, Tensor]) -> Scored:
    if isinstance(loss, Tensor):
        return Scored(loss.reshape(()) if loss.ndim else loss)
    named = {name: as_scored(term).loss for name, term in loss.items()}
    return Scored(torch.stack([term.float() for term in named.values()]).sum(), named=named)


def score_without_gradients(
    output: Any, target: Any, loss_fn: Any, learned: Sequence[bool], keeps_values: bool
) -> Scored:
    """Gives the loss a small graph of its own, which begins at the outputs that are `learned`."""
    tensors = tensors_in(output)
    has_lazy = any(isinstance(tensor, LazyLogits) for tensor in tensors)
    with torch.enable_grad():
        marks = [mark and not isinstance(t, LazyLogits) for t, mark in zip(tensors, learned, strict=True)]
        output = with_tensors(output, (marked(t) if mark else t for t, mark in zip(tensors, marks, strict=True)))
        with _LazyWithoutGradients() if has_lazy else nullcontext():
            return score(output, target, loss_fn, keeps_values)


def zero_from(output: Any) -> Tensor:
    """A loss of zero that reaches every output."""
    return torch.stack([tensor.float().sum() for tensor in tensors_in(output) if tensor.requires_grad]).sum() * 0


def marked(tensor: Tensor, **facts: Any) -> Tensor:
    """The same memory as the start of a graph. Unlike a leaf it may be changed in place."""
    return _Start.apply(torch.empty(0, requires_grad=True), tensor.detach(), facts)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, tensor: Tensor, facts: dict[str, Any]) -> Tensor:
        if facts:
            ctx.save_for_backward(facts.pop("target"))
            vars(ctx).update(facts)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return None, None, None


class _LazyWithoutGradients(TorchFunctionMode):
    """With gradients on, the chunked loss would compute them. So it runs without, and its result starts the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lazies = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, LazyLogits)]
        if not lazies:
            return func(*args, **kwargs)
        source = lazies[0].projection
        if not source.was_computed:
            with torch.no_grad():
                result = func(*args, **kwargs)
            if not source.was_computed and func is F.cross_entropy:
                mean, ignored = kwargs.get("reduction", "mean") == "mean", kwargs.get("ignore_index", IGNORE)
                options = SimpleNamespace(mean=mean, ignore_index=ignored)
                return marked(result, target=args[1], options=options, averaged_items=None)
            if not source.was_computed:
                return result
            if private.version(lazies[0].computed()):  # changed in place, which must not happen twice
                return result if result is None else marked(result)
        for lazy in lazies:
            if not lazy.computed().requires_grad:
                lazy.value = marked(lazy.computed())
        args, kwargs = map_tensors(lambda t: t.computed() if isinstance(t, LazyLogits) else t, (args, kwargs))
        return func(*args, **kwargs)


class _Addends(TorchFunctionMode):
    """The graph does not keep the operands of an addition."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Node, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and getattr(func, "__name__", "").strip("_") in _JOINS:
            for tensor in tensors_in(args):
                if type(tensor) is Tensor and tensor.numel() == 1 and tensor.grad_fn is not None:
                    self.values[tensor.grad_fn] = tensor.clone()  # `+=` changes the original
        return func(*args, **(kwargs or {}))


def _nodes_of(output: Any) -> set[Node]:
    tensors = [tensor.value if isinstance(tensor, LazyLogits) else tensor for tensor in tensors_in(output)]
    with private.plain_tensor_functions():
        return {tensor.grad_fn for tensor in tensors if tensor is not None} - {None}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
