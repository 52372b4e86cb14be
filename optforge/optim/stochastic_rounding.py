"""precision.rounding=stochastic: each update is computed in fp32, and rounded back to bf16 at random.

A value rounds up with the odds that make it right on average, so an update far below bf16's resolution still counts.
AdamW has one kernel for that. Any other optimizer steps fp32 copies of the weights and the state, a part at a time.
"""

import copy
import functools
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.kernels.adamw_stochastic import ADAMW_STOCHASTIC, round_stochastically
from optforge.kernels.flat import flat_views
from optforge.kernels.private import increment_each_
from optforge.optim.elementwise import is_elementwise, is_per_element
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
        by_kernel = []
        for index, (weight, group) in enumerate(weights):
            if weight.grad is None or weight.dtype != torch.bfloat16:
                continue
            # Replicas have to draw the same numbers, and a resumed run those of an unbroken one.
            seed = self.steps() * len(weights) + index
            state = optimizer.state[weight]
            if _is_fused_adamw(optimizer, group) and (flat := _adamw_operands(weight, state)):
                by_kernel.append(_AdamWOperands(flat, state["step"], group, seed))
            else:
                _step(inner, group, weight, state, self._generator(weight.device).manual_seed(seed))
            weight.grad = None
        _step_by_kernel(by_kernel)


class _AdamWOperands(NamedTuple):
    flat: list[Tensor]  # the weight, its gradient and its two moments
    step: Tensor
    group: dict[str, Any]
    seed: int


def _is_fused_adamw(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Adam with no weight decay is AdamW too."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not group["fused"]:
        return False
    decays_as_adamw = group["decoupled_weight_decay"] or not group["weight_decay"]
    return decays_as_adamw and not group["amsgrad"] and not group["maximize"]


def _adamw_operands(weight: Any, state: dict[str, Any]) -> list[Tensor] | None:
    if not state:  # as torch's fused AdamW would make it
        state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
        state["exp_avg"] = torch.zeros_like(weight)
        state["exp_avg_sq"] = torch.zeros_like(weight)
    moments = state["exp_avg"], state["exp_avg_sq"]
    if weight.grad.is_sparse or any(moment.dtype != torch.bfloat16 for moment in moments):
        return None
    return flat_views(weight, weight.grad, *moments)


def _step_by_kernel(operands: list[_AdamWOperands]) -> None:
    if not operands:
        return
    increment_each_([each.step for each in operands])
    for flat, step, group, seed in operands:
        if not len(flat[0]):  # a rank may hold nothing of a small weight
            continue
        rate = float(group["lr"])
        first_beta, second_beta = map(float, group["betas"])
        key = random.Random(seed).getrandbits(31)  # neighbouring seeds must not give overlapping draws
        ADAMW_STOCHASTIC(
            *flat, step, rate, 1 - rate * group["weight_decay"], first_beta, second_beta, group["eps"], key
        )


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
    if target.dtype == torch.bfloat16:
        noise = torch.randint(2**16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
        values = round_stochastically(values, noise)
    target.copy_(values)
