"""precision.rounding=stochastic: the user's optimizer steps fp32 copies, a part at a time, and they are rounded back.

A value rounds up with the odds that make it right on average, so an update far below bf16's resolution still counts.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optforge.parallel.optimizers import is_elementwise, is_per_element
from optforge.runtime import private
from optforge.runtime.trees import local

_AT_ONCE = 2**23  # elements


class WidenedStep:
    """A hook before `optimizer.step`. It takes the gradients that it has used, so that the step itself skips them."""

    def __init__(self, steps: Callable[[], int]) -> None:
        self.steps = steps
        self._generator = functools.cache(torch.Generator)

    @torch.no_grad()
    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = [(weight, group) for group in optimizer.param_groups for weight in group["params"]]
        inner = private.copy_without_hooks(optimizer)
        for index, (weight, group) in enumerate(weights):
            if weight.grad is not None and weight.dtype == torch.bfloat16:
                # Replicas have to draw the same numbers, and a resumed run those of an unbroken one.
                generator = self._generator(weight.device).manual_seed(self.steps() * len(weights) + index)
                _step(inner, group, weight, optimizer.state[weight], generator)
                weight.grad = None


def _step(inner: Any, group: dict[str, Any], weight: Any, state: dict[str, Any], generator: torch.Generator) -> None:
    before = dict(state)
    for part in _parts(weight, is_elementwise(inner) and not weight.grad.is_sparse):
        wide = part(weight).float()
        wide.grad = part(weight.grad).float()
        own = {k: _wide(part(v)) if is_per_element(weight, k, v) else copy.deepcopy(v) for k, v in before.items()}
        inner.param_groups, inner.state = [group | {"params": [wide]}], defaultdict(dict, {wide: own})
        inner.step()
        store(local(part(weight)), local(wide), generator)
        for key, value in own.items():
            if not is_per_element(wide, key, value):
                state[key] = value
                continue
            if not isinstance(state.get(key), Tensor):
                state[key] = torch.zeros_like(weight, dtype=None if value.is_floating_point() else value.dtype)
            store(local(part(state[key])), local(value), generator)
    inner.param_groups, inner.state = [], {}


def _parts(weight: Tensor, can_cut: bool) -> list[Callable[[Tensor], Tensor]]:
    """Each takes its part of a tensor that is laid out as the weight is."""
    if not can_cut or local(weight).numel() <= _AT_ONCE:
        return [local if can_cut else Tensor.detach]
    rows = max(1, _AT_ONCE // local(weight)[0].numel())
    starts = range(0, len(local(weight)), rows)
    return [lambda tensor, start=start: local(tensor)[start : start + rows] for start in starts]  # type: ignore[misc]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def store(target: Tensor, values: Tensor, generator: torch.Generator) -> None:
    """bf16 is the upper half of fp32, so noise is added to the lower half before that is cut off."""
    if target.dtype == torch.bfloat16:
        noise = torch.randint(2**16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
        rounded = noise.add_(values.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
        values = rounded.where(values.isfinite(), values)
    target.copy_(values)
