"""Calls the loss function, and checks and unpacks what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor

from optforge.batches.counts import described
from optforge.errors import RecipeError
from optforge.runtime.trees import tensors_in


@dataclass(frozen=True)
class Scored:
    """The loss of one micro-batch, not yet weighted.

    Attributes:
        loss: A tensor with no dimensions.
        metrics: Further means to report, such as an accuracy.
        named: The terms whose sum is `loss`, if the loss function returned `{name: term}`.
    """

    loss: Tensor
    metrics: dict[str, Any] = field(default_factory=dict)
    named: dict[str, Tensor] | None = None


def score(output: Any, target: Any, loss_fn: Any) -> Scored:
    """Returns `loss_fn(output, target)`. If `loss_fn` is None, it returns the loss that the model has computed."""
    if loss_fn is not None:
        return unpack_result(loss_fn(output, target))
    loss = loss_of_model(output)
    balancing_loss = output.get("aux_loss") if isinstance(output, Mapping) else None
    metrics = {"balancing_loss": balancing_loss.detach()} if _is_scalar(balancing_loss) else {}
    return as_scored(loss, metrics)


def loss_of_model(output: Any) -> Tensor:
    """Returns `output.loss`, or `output["loss"]`, or the output itself if that is one number."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not _is_scalar(loss):
        raise RecipeError(
            f"The model returned no loss (got {described(loss)}). Pass loss_fn to apply_recipe, or pass labels."
        )
    return loss


def unpack_result(result: Any) -> Scored:
    """Reads what a loss function has returned: a loss, or a pair of a loss and its metrics."""
    if isinstance(result, tuple) and len(result) == 2:
        loss, metrics = result
    else:
        loss = result
        metrics = {}
    if not is_loss(loss) or not isinstance(metrics, Mapping):
        raise RecipeError(
            f"loss_fn has to return a mean or a sum, or (loss, {{name: mean}}); it returned {described(loss)}."
        )
    return as_scored(loss, metrics)


def is_loss(value: object) -> bool:
    """Returns whether `value` is a tensor with one element, or `{name: term}` with at least one such tensor."""
    if isinstance(value, Mapping):
        return bool(value) and all(_is_scalar(term) for term in value.values())
    return _is_scalar(value)


def as_scored(loss: Tensor | Mapping[str, Tensor], metrics: Mapping[str, Any] | None = None) -> Scored:
    """Wraps a value for which `is_loss` holds."""
    metrics = dict(metrics or {})
    if isinstance(loss, Tensor):
        return Scored(_without_dimensions(loss), metrics)
    named = {name: _without_dimensions(term) for name, term in loss.items()}
    total = torch.stack([term.float() for term in named.values()]).sum()
    return Scored(total, metrics, named)


def zero_from(output: Any) -> Tensor:
    """Returns a loss of zero that depends on every output, so that its backward pass runs through the whole model."""
    sums = [tensor.float().sum() for tensor in tensors_in(output) if tensor.requires_grad]
    return torch.stack(sums).sum() * 0


def _without_dimensions(loss: Tensor) -> Tensor:
    return loss.reshape(()) if loss.ndim else loss


def _is_scalar(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.numel() == 1
