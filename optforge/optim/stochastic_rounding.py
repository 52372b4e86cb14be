"""precision.rounding=stochastic: each update is computed in fp32, and rounded back to bf16 at random.

Next to 1.0, bf16 has steps of 0.0078, so rounding to the nearest loses an update of 0.001 every time. Here 1.001 rounds
up in 13% of the steps and down in the others, which is right on average.

Fused AdamW has one kernel for that. Any other optimizer steps fp32 copies of the weights and of its state, one weight
at a time, so that the copies take little memory.
"""

import copy
import functools
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optforge.kernels.adamw_stochastic import ADAMW_STOCHASTIC, round_stochastically
from optforge.kernels.flat import flat_views
from optforge.kernels.private import increment_each_
from optforge.optim.elementwise import is_elementwise, is_per_element
from optforge.runtime import private
from optforge.runtime.trees import local

_AT_ONCE = 2**23  # How many elements of a weight are widened to fp32 at a time.


class WidenedStep:
    """A hook before `optimizer.step` that updates the bf16 weights itself.

    It takes away the gradients that it has used, so the optimizer's own step skips those weights.

    Args:
        steps: Returns how many steps the run has taken. The random numbers are seeded with it.
    """

    def __init__(self, steps: Callable[[], int]) -> None:
        self.steps = steps
        self._generator_on = functools.cache(torch.Generator)

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        weights = [(weight, group) for group in optimizer.param_groups for weight in group["params"]]
        scratch_optimizer = private.copy_without_hooks(optimizer)
        by_kernel = []
        for index, (weight, group) in enumerate(weights):
            if weight.grad is None or weight.dtype != torch.bfloat16:
                continue
            # Replicas have to draw the same numbers, and a resumed run those of an unbroken one.
            seed = self.steps() * len(weights) + index
            state = optimizer.state[weight]
            operands = _kernel_operands(weight, state, group, seed) if _is_fused_adamw(optimizer, group) else None
            if operands is not None:
                by_kernel.append(operands)
            else:
                generator = self._generator_on(weight.device).manual_seed(seed)
                _step_widened(scratch_optimizer, group, weight, state, generator)
            weight.grad = None
        _step_by_kernel(by_kernel)


class _KernelOperands(NamedTuple):
    """What the AdamW kernel needs for one weight. The first four are flat views."""

    weight: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step: Tensor
    group: dict[str, Any]
    seed: int


def _is_fused_adamw(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not group["fused"]:
        return False
    # Adam without weight decay is AdamW too.
    decays_as_adamw = group["decoupled_weight_decay"] or not group["weight_decay"]
    return decays_as_adamw and not group["amsgrad"] and not group["maximize"]


def _kernel_operands(weight: Any, state: dict[str, Any], group: dict[str, Any], seed: int) -> _KernelOperands | None:
    """Returns None if the kernel does not take this weight. Either way, the weight has its state afterwards."""
    if not state:  # This is the state that torch's fused AdamW would make.
        state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
        state["exp_avg"] = torch.zeros_like(weight)
        state["exp_avg_sq"] = torch.zeros_like(weight)
    moments = (state["exp_avg"], state["exp_avg_sq"])
    if weight.grad.is_sparse or any(moment.dtype != torch.bfloat16 for moment in moments):
        return None
    flat = flat_views(weight, weight.grad, *moments)
    if flat is None:
        return None
    flat_weight, gradient, first_moment, second_moment = flat
    return _KernelOperands(flat_weight, gradient, first_moment, second_moment, state["step"], group, seed)


def _step_by_kernel(operands: list[_KernelOperands]) -> None:
    if not operands:
        return
    increment_each_([each.step for each in operands])
    for each in operands:
        if not len(each.weight):  # A rank may hold nothing of a small weight.
            continue
        rate = float(each.group["lr"])
        decay = 1 - rate * each.group["weight_decay"]
        first_beta, second_beta = map(float, each.group["betas"])
        # The kernel hashes `key + element`, so the neighbouring seeds themselves would give overlapping draws.
        key = random.Random(each.seed).getrandbits(31)
        tensors = (each.weight, each.gradient, each.first_moment, each.second_moment, each.step)
        ADAMW_STOCHASTIC(*tensors, rate, decay, first_beta, second_beta, each.group["eps"], key)


def _step_widened(
    scratch_optimizer: Optimizer, group: dict[str, Any], weight: Any, state: dict[str, Any], generator: torch.Generator
) -> None:
    """Steps one weight in fp32, by lending `scratch_optimizer` a copy of it and of its `state`, part by part."""
    state_before = dict(state)  # Every part starts from the same counters.
    can_split = is_elementwise(scratch_optimizer) and not weight.grad.is_sparse
    for part_of in _parts(weight, can_split):
        wide = part_of(weight).float()
        wide.grad = part_of(weight.grad).float()
        wide_state = {}
        for key, value in state_before.items():
            is_laid_out_as_weight = is_per_element(weight, key, value)
            wide_state[key] = _widened(part_of(value)) if is_laid_out_as_weight else copy.deepcopy(value)

        scratch_optimizer.param_groups = [group | {"params": [wide]}]
        scratch_optimizer.state = defaultdict(dict, {wide: wide_state})
        scratch_optimizer.step()

        store(local(part_of(weight)), local(wide), generator)
        for key, value in wide_state.items():
            if not is_per_element(wide, key, value):
                state[key] = value
                continue
            if not isinstance(state.get(key), Tensor):  # The first step has made this entry.
                dtype = weight.dtype if value.is_floating_point() else value.dtype
                state[key] = torch.zeros_like(weight, dtype=dtype)
            store(local(part_of(state[key])), local(value), generator)

    # These would keep the last part's copies alive.
    scratch_optimizer.param_groups = []
    scratch_optimizer.state = defaultdict(dict)


def _parts(weight: Tensor, can_split: bool) -> list[Callable[[Tensor], Tensor]]:
    """Returns one function for each part of the weight, which takes that part of any tensor that is laid out alike."""
    if not can_split:
        return [Tensor.detach]  # The optimizer sees the full weight, as a DTensor if it is one.
    own = local(weight)
    if own.numel() <= _AT_ONCE:
        return [local]
    rows = max(1, _AT_ONCE // own[0].numel())
    return [functools.partial(_own_rows, slice(start, start + rows)) for start in range(0, len(own), rows)]


def _own_rows(rows: slice, tensor: Tensor) -> Tensor:
    return local(tensor)[rows]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def store(target: Tensor, values: Tensor, generator: torch.Generator) -> None:
    """Copies fp32 `values` into `target`, and rounds them stochastically if that is bf16."""
    if target.dtype == torch.bfloat16:
        noise = torch.randint(2**16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
        values = round_stochastically(values, noise)
    target.copy_(values)
