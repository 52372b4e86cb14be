"""Says how many items the loss of a micro-batch averages: its valid tokens, its samples, or the entries of a mask.

That number is the micro-batch's weight in the update (see losses/counts.py). It can be stated in three ways:

- by the loss itself, with `@states_count(...)`, as every built-in loss does;
- by the user's `count_fn`, which wins over the loss's own;
- by `run.backward(loss, count=...)`, in a loop of the user's own.

A count that nobody states is inferred, by losses/infer/.
"""

import functools
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.interface import IGNORE
from optforge.tracing.weightless import lacks_values

Count = float | Tensor  # A tensor is never read, since the host would have to wait for the device.
Counts = Mapping[str, Count | None]  # One for each term of the loss. None marks a term that is a sum.
CountFn = Callable[[Any, Any], Count | Counts]

_Loss = TypeVar("_Loss", bound=Callable[..., Any])
_STATED_COUNT = "optforge_count_fn"


def states_count(count_fn: CountFn) -> Callable[[_Loss], _Loss]:
    """Returns a decorator that attaches `count_fn(inputs, target)` to a loss function.

    The loss has to give finite gradients when its count is zero, as torch's cross-entropy does. In return, nothing
    ever looks at its autograd graph.
    """

    def attach(loss_fn: _Loss) -> _Loss:
        vars(loss_fn)[_STATED_COUNT] = count_fn
        return loss_fn

    return attach


def count_fn_of(loss_fn: object) -> CountFn | None:
    """Returns the count function that `states_count` attached to `loss_fn`, or None."""
    if isinstance(loss_fn, functools.partial):
        loss_fn = loss_fn.func
    return getattr(loss_fn, "__dict__", {}).get(_STATED_COUNT)


def call_count_fn(count_fn: CountFn, inputs: Any, target: Any) -> Count | Counts:
    """Calls `count_fn` on a micro-batch, and refuses a result that is no count."""
    result = count_fn(inputs, target)
    if not isinstance(result, Mapping):
        return _checked(result)
    return {name: None if count is None else _checked(count) for name, count in result.items()}


def is_count(value: object) -> bool:
    """Returns whether `value` is a tensor with one element, or a number that is not negative."""
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, Real) and float(value) >= 0


def as_count(value: Count) -> Count:
    """Turns a tensor on the host into a number, which needs no copy to the device. Any other tensor stays one."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach().reshape(())
    if type(value) is not Tensor or not value.is_cpu:
        return value
    widened = value.double()
    if lacks_values(widened):  # An estimate traces the step on tensors that have only shapes.
        return value
    return float(np.from_dlpack(widened))  # numpy can only view host memory, so this never waits for a GPU.


def described(value: object) -> str:
    """Describes, for a message, a value that should have been one number."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return repr(value) if isinstance(value, Real) else type(value).__name__


def labels_of(inputs: Any, target: Any, shifts_labels: bool) -> Tensor | None:
    """Returns the tensor that the loss compares the output with: the target, or the `labels` among the inputs.

    Args:
        inputs: The inputs of a micro-batch.
        target: Its target, or None if the model computes the loss.
        shifts_labels: Whether the model is a causal one, which predicts every label but the first.
    """
    labels = target
    if target is None and isinstance(inputs, Mapping) and isinstance(inputs.get("labels"), Tensor):
        if inputs.get("shift_labels") is not None:
            labels = inputs["shift_labels"]
        elif shifts_labels:
            labels = inputs["labels"][..., 1:]
        else:
            labels = inputs["labels"]
    return labels if isinstance(labels, Tensor) else None


def label_positions(labels: Tensor | None, loss_fn: object) -> int | None:
    """Returns how many items the loss would average if none were ignored, or None if the shapes do not tell."""
    if labels is None or isinstance(loss_fn, nn.CTCLoss | nn.MultiLabelMarginLoss):
        return None
    if not labels.is_floating_point():
        return labels.numel()
    if isinstance(loss_fn, nn.CrossEntropyLoss):  # The labels are class probabilities.
        classes = labels.shape[min(1, labels.ndim - 1)]
        return labels.numel() // classes
    is_torch_criterion = type(loss_fn).__module__ == nn.modules.loss.__name__
    if is_torch_criterion and loss_setting(loss_fn, "reduction") == "mean":
        return labels.numel()
    return None


def valid_labels(labels: Tensor, ignore_index: int | None = None) -> Tensor:
    """Counts the integer labels that are not `ignore_index`, which by default is torch's -100."""
    return (labels.long() != (IGNORE if ignore_index is None else ignore_index)).sum()


def loss_setting(loss_fn: object, name: str) -> Any:
    """Returns an option such as `reduction` of a torch criterion or a `functools.partial`, or None if it has none."""
    if isinstance(loss_fn, functools.partial):
        return loss_fn.keywords.get(name)
    return getattr(loss_fn, name, None)


def _checked(count: Any) -> Count:
    if not is_count(count):
        raise RecipeError(f"count_fn has to return one number, or {{name: number}}; it returned {described(count)}.")
    return as_count(count)
