"""AdamW with both moments of an element in 16 bits. kernels/adamw_8bit.py has the format and the arithmetic.

With no scale that a block shares, the state is cut, saved and loaded as the weights are, and gives the same update on
any number of ranks. A GPU steps each weight by one kernel. A CPU steps pieces that stay in its cache.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.kernels.adamw_8bit import ADAMW_8BIT, StepNumbers, advance_moments, decode_moments
from optforge.kernels.flat import flat_views
from optforge.recipe.options.option import Tolerance
from optforge.runtime import private
from optforge.runtime.devices import runs_as_gpu
from optforge.runtime.trees import joined, local, split_like

_AT_ONCE = {False: 2**17, True: 2**23}  # elements, by whether they are on a GPU

Piece = tuple[Tensor, Tensor, Tensor]  # some rows of a weight, of its gradient and of its codes


class AdamW8bit(torch.optim.Optimizer):
    """Takes torch's AdamW's first five arguments. Its state is a quarter of that one's."""

    compiles = False  # whether the pieces are stepped by compiled code
    takes_grad_scale = True  # a step divides the gradients by `self.grad_scale`, if there is one
    tolerance = Tolerance(5e-3, 5e-2, 2.5e-1, 2.5e-1, 5e-2)  # against AdamW

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            by_step: dict[tuple[int, torch.device], list[Piece]] = defaultdict(list)
            for weight in (each for each in group["params"] if each.grad is not None):
                if weight.grad.is_sparse or weight.is_complex():
                    raise RecipeError("AdamW8bit takes neither sparse gradients nor complex weights. Use AdamW.")
                state = self.state[weight]
                if not state:
                    state.update(step=0, moments=torch.zeros_like(weight, dtype=torch.int16))
                state["step"] += 1
                tensors = weight, weight.grad, state["moments"]
                if runs_as_gpu(weight) and (flat := flat_views(*tensors)):
                    self._update_by_kernel(flat, group, state["step"])
                else:
                    by_step[state["step"], weight.device] += _pieces(*tensors)
            for (step, _), pieces in by_step.items():
                for bucket in _buckets(pieces):
                    self._update(bucket, group, step)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's would cast the codes to the weights' dtype."""
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, key in zip(group["params"], saved["params"], strict=True):
                if key in state_dict["state"]:
                    self.state[weight]["moments"] = state_dict["state"][key]["moments"].to(weight.device, copy=True)

    def exact(self) -> torch.optim.AdamW:
        """The optimizer that this one approximates."""
        return torch.optim.AdamW([dict(group) for group in self.param_groups])

    def exact_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        """This rank's part of the moments, as that one holds them."""
        if not (state := self.state.get(weight)):
            return {}
        first, root = decode_moments(local(state["moments"]))
        shares = [1 - beta ** state["step"] for beta in group["betas"]]
        return {"exp_avg": first * shares[0], "exp_avg_sq": root.square() * shares[1]}

    def _update_by_kernel(self, flat: list[Tensor], group: dict[str, Any], step: int) -> None:
        if not len(flat[0]):  # a rank may hold nothing of a small weight
            return
        rate = float(group["lr"])
        numbers = list(StepNumbers.at(step, group["betas"], group["eps"]))
        ADAMW_8BIT(*flat, self._gradient_scale(flat[0].device), numbers, rate, 1 - rate * group["weight_decay"])

    def _update(self, bucket: list[Piece], group: dict[str, Any], step: int) -> None:
        weights, gradients, codes = zip(*bucket, strict=True)
        device = weights[0].device
        gradient = joined(gradients).float()
        if (scale := self._gradient_scale(device)) is not None:
            gradient = gradient / scale
        numbers: Any = StepNumbers.at(step, group["betas"], group["eps"])
        advance = advance_moments
        if self.compiles:
            numbers = torch.tensor(numbers, device="cpu").to(device, non_blocking=True)
            advance = _compiled()
        direction, new_codes = advance(gradient, joined(codes), numbers)
        rate = float(group["lr"])
        private.copy_each_(codes, split_like(new_codes, codes))
        private.decay_and_add_(weights, 1 - rate * group["weight_decay"], split_like(direction, weights), -rate)

    def _gradient_scale(self, device: torch.device) -> Tensor | None:
        scale = getattr(self, "grad_scale", None)
        return None if scale is None else scale.to(device, torch.float32)


@functools.cache
def _compiled() -> Any:
    return torch.compile(advance_moments, dynamic=True)


def _pieces(*tensors: Tensor) -> Iterator[Any]:
    parts = [torch.atleast_1d(local(tensor)) for tensor in tensors]
    if parts[0].numel():
        rows = max(1, _AT_ONCE[runs_as_gpu(parts[0])] * len(parts[0]) // parts[0].numel())
        yield from zip(*(part.split(rows) for part in parts), strict=True)


def _buckets(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Small weights share their kernels."""
    bucket: list[Piece] = []
    size = 0
    for piece in pieces:
        if bucket and size + piece[0].numel() > _AT_ONCE[runs_as_gpu(piece[0])]:
            yield bucket
            bucket, size = [], 0
        bucket.append(piece)
        size += piece[0].numel()
    if bucket:
        yield bucket
