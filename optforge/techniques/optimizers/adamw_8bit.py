"""AdamW with both moments of an element in 16 bits.

Nine bits hold the logarithm of the second moment's root, and seven the first moment over that root. With no scale that
a block shares, the state is cut, saved and loaded as the weights are, and gives the same update on any number of ranks.
The point at which a code rounds up moves from step to step, so that a moment which changes by less than one code still
follows.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.recipe.options.option import Tolerance
from optforge.runtime import private
from optforge.runtime.devices import runs_as_gpu
from optforge.runtime.trees import joined, local, split_like

_ROOTS_AN_OCTAVE, _MIDDLE_OCTAVE = 12, -9  # so roots run from 5e-10 to 4,900, in steps of 6%
_RATIO_LEVELS, _LARGEST_RATIO = 63, 4  # spaced by their squares
_AT_ONCE = {False: 2**17, True: 2**23}  # elements; on a CPU, what stays in the cache
_GOLDEN, _SILVER = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1  # their multiples spread evenly over 0 to 1

Piece = tuple[Tensor, Tensor, Tensor]  # some rows of a weight, of its gradient and of its codes


class AdamW8bit(torch.optim.Optimizer):
    """Takes torch's AdamW's first five arguments. Its state is a quarter of that one's."""

    compiles = False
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
                by_step[state["step"], weight.device] += _pieces(weight, weight.grad, state["moments"])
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
        first, root = _decoded(local(state["moments"]))
        shares = [1 - beta ** state["step"] for beta in group["betas"]]
        return {"exp_avg": first * shares[0], "exp_avg_sq": root.square() * shares[1]}

    def _update(self, bucket: list[Piece], group: dict[str, Any], step: int) -> None:
        weights, gradients, codes = zip(*bucket, strict=True)
        # The moments are kept with their bias corrected.
        numbers: Any = [(1 - beta) / (1 - beta**step) for beta in group["betas"]]
        numbers += [group["eps"], step * _GOLDEN % 1, step * _SILVER % 1]
        operands = joined(gradients).float(), joined(codes)
        if self.compiles:
            numbers = torch.tensor(numbers, device="cpu").to(weights[0].device, non_blocking=True)
        direction, new_codes = (_compiled() if self.compiles else _advanced)(*operands, numbers)
        rate = float(group["lr"])
        private.copy_each_(codes, split_like(new_codes, codes))
        private.decay_and_add_(weights, 1 - rate * group["weight_decay"], split_like(direction, weights), -rate)


def _advanced(gradient: Tensor, codes: Tensor, numbers: Any) -> tuple[Tensor, Tensor]:
    """Adam's direction, from the moments before they are rounded, and their new codes."""
    first_share, second_share, eps, root_offset, ratio_offset = (numbers[index] for index in range(5))
    first, root = _decoded(codes)
    first = first.lerp_(gradient, first_share)
    root = root.square_().lerp_(gradient.square(), second_share).sqrt_()
    root_code = root.log2().sub_(_MIDDLE_OCTAVE).mul_(_ROOTS_AN_OCTAVE).add_(root_offset).floor_().clamp_(-256, 255)
    ratio_code = first.abs().div_(_root_of(root_code)).sqrt_().mul_(_RATIO_LEVELS / _LARGEST_RATIO**0.5)
    ratio_code = ratio_code.add_(ratio_offset).floor_().clamp_(max=_RATIO_LEVELS).copysign_(first)
    return first.div_(root.add_(eps)), root_code.mul_(128).add_(ratio_code).add_(64).to(torch.int16)


def _decoded(codes: Tensor) -> tuple[Tensor, Tensor]:
    root, ratio_code = _root_of((codes >> 7).float()), (codes & 127).float().sub_(64)
    return ratio_code.abs().mul_(ratio_code).mul_(root).mul_(_LARGEST_RATIO / _RATIO_LEVELS**2), root


def _root_of(code: Tensor) -> Tensor:
    return (code / _ROOTS_AN_OCTAVE).add_(_MIDDLE_OCTAVE).exp2_()


@functools.cache
def _compiled() -> Any:
    return torch.compile(_advanced, dynamic=True)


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
