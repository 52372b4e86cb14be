"""AdamW with both moments of an element in 16 bits. kernels/adamw_8bit.py has the format and the arithmetic.

Other 8-bit optimizers share one scale among a block of elements. Here each element's code stands alone. So the state is
sharded, saved and loaded just as the weights are, and gives the same update on any number of ranks.

A GPU steps each weight by one kernel. A CPU takes a few dozen passes over the data, so it works in *buckets* that stay
in its cache: a large weight is split into pieces of rows, and small weights are joined.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optforge.errors import RecipeError
from optforge.kernels.adamw_8bit import ADAMW_8BIT, StepNumbers, advance_moments, decode_moments
from optforge.kernels.flat import flat_views
from optforge.recipe.options.option import Tolerance
from optforge.runtime import private
from optforge.runtime.devices import runs_as_gpu
from optforge.runtime.trees import joined, local, split_like

_BUCKET_ELEMENTS = {"cpu": 2**17, "cuda": 2**23}


class _Piece(NamedTuple):
    """The same part of a weight, of its gradient and of its moments' codes."""

    weight: Tensor
    gradient: Tensor
    codes: Tensor


class AdamW8bit(torch.optim.Optimizer):
    """AdamW whose state takes 2 bytes for each element of a weight, where torch's takes 8.

    The two moments are rounded, so the updates are close to AdamW's and not equal to them. The format holds gradients
    whose typical size is from 5e-10 to 4,900. It takes neither sparse gradients nor complex weights, and it cannot be
    captured by `cuda_graphs=step`.

    Args:
        params: The weights to train, or groups of them with settings of their own, as for any torch optimizer.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: It is added to the root of the second moment before the division.
        weight_decay: The decoupled weight decay. Each step multiplies a weight by `1 - lr * weight_decay`.

    Example:
        >>> optimizer = optforge.AdamW8bit(model.parameters(), lr=2e-4)
    """

    compiles = False
    """Whether the buckets are stepped by compiled code. A run sets it under `compile_mode`."""
    takes_grad_scale = True
    """Tells a run that a step divides the gradients by `self.grad_scale`, if that is set, as torch's fused ones do."""
    tolerance = Tolerance(loss=5e-3, grad_norm=5e-2, update=2.5e-1, optimizer_state=2.5e-1, buffer=5e-2)
    """How far `verify` lets it be from AdamW."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every weight that has a gradient.

        Args:
            closure: A function that computes the loss and the gradients, as for any torch optimizer.

        Returns:
            What `closure` returned, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict()` returned. The codes stay int16, which torch would cast to the weights' dtype."""
        super().load_state_dict(state_dict)
        saved_states = state_dict["state"]
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, key in zip(group["params"], saved_group["params"], strict=True):
                if key in saved_states:
                    self.state[weight]["moments"] = saved_states[key]["moments"].to(weight.device, copy=True)

    def exact(self) -> torch.optim.AdamW:
        """Returns torch's AdamW over the same groups, with which `verify` compares this optimizer."""
        return torch.optim.AdamW([dict(group) for group in self.param_groups])

    def exact_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        """Returns this rank's part of the moments of `weight`, which is in `group`, as torch's AdamW holds them."""
        state = self.state.get(weight)
        if not state:
            return {}
        first, root = decode_moments(local(state["moments"]))
        # The codes hold the moments with their bias corrected, and torch holds them without.
        first_correction, second_correction = (1 - beta ** state["step"] for beta in group["betas"])
        return {"exp_avg": first * first_correction, "exp_avg_sq": root.square() * second_correction}

    def _step_group(self, group: dict[str, Any]) -> None:
        # Pieces can share a bucket if they have the same step count and device.
        pieces: dict[tuple[int, torch.device], list[_Piece]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if weight.grad.is_sparse or weight.is_complex():
                raise RecipeError("AdamW8bit takes neither sparse gradients nor complex weights. Use AdamW.")
            state = self.state[weight]
            if not state:
                state["step"] = 0
                state["moments"] = torch.zeros_like(weight, dtype=torch.int16)
            state["step"] += 1

            flat = flat_views(weight, weight.grad, state["moments"]) if runs_as_gpu(weight) else None
            if flat is not None:
                self._update_by_kernel(_Piece(*flat), group, state["step"])
            else:
                pieces[state["step"], weight.device] += _split_into_pieces(weight, weight.grad, state["moments"])

        for (step, _), alike in pieces.items():
            for bucket in _buckets(alike):
                self._update_bucket(bucket, group, step)

    def _update_by_kernel(self, flat: _Piece, group: dict[str, Any], step: int) -> None:
        if not len(flat.weight):  # A rank may hold nothing of a small weight.
            return
        rate = float(group["lr"])
        decay = 1 - rate * group["weight_decay"]
        numbers = StepNumbers.at(step, group["betas"], group["eps"])
        gradient_scale = self._gradient_scale(flat.weight.device)
        ADAMW_8BIT(flat.weight, flat.gradient, flat.codes, gradient_scale, list(numbers), rate, decay)

    def _update_bucket(self, bucket: list[_Piece], group: dict[str, Any], step: int) -> None:
        weights, gradients, codes = zip(*bucket, strict=True)
        device = weights[0].device
        gradient = joined(gradients).float()
        gradient_scale = self._gradient_scale(device)
        if gradient_scale is not None:
            gradient = gradient / gradient_scale

        numbers = StepNumbers.at(step, group["betas"], group["eps"])
        if self.compiles:
            # As Python floats the numbers would be constants of the compiled code, and they change at every step.
            numbers_on_device = torch.tensor(numbers, device="cpu").to(device, non_blocking=True)
            direction, new_codes = _compiled_advance_moments()(gradient, joined(codes), numbers_on_device)
        else:
            direction, new_codes = advance_moments(gradient, joined(codes), numbers)

        rate = float(group["lr"])
        decay = 1 - rate * group["weight_decay"]
        private.copy_each_(codes, split_like(new_codes, codes))
        private.decay_and_add_(weights, decay, split_like(direction, weights), -rate)

    def _gradient_scale(self, device: torch.device) -> Tensor | None:
        scale = getattr(self, "grad_scale", None)
        return None if scale is None else scale.to(device, torch.float32)


@functools.cache
def _compiled_advance_moments() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(advance_moments, dynamic=True)


def _bucket_elements(tensor: Tensor) -> int:
    return _BUCKET_ELEMENTS["cuda" if runs_as_gpu(tensor) else "cpu"]


def _split_into_pieces(weight: Tensor, gradient: Tensor, codes: Tensor) -> list[_Piece]:
    """Splits this rank's part of a weight by rows, into views that each fit in a bucket if one row does."""
    weight, gradient, codes = (torch.atleast_1d(local(tensor)) for tensor in (weight, gradient, codes))
    if not weight.numel():
        return []
    elements_of_a_row = weight.numel() // len(weight)
    rows = max(1, _bucket_elements(weight) // elements_of_a_row)
    return [_Piece(*parts) for parts in zip(weight.split(rows), gradient.split(rows), codes.split(rows), strict=True)]


def _buckets(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """Groups consecutive pieces, so that small weights share their operators."""
    bucket: list[_Piece] = []
    elements = 0
    for piece in pieces:
        if bucket and elements + piece.weight.numel() > _bucket_elements(piece.weight):
            yield bucket
            bucket = []
            elements = 0
        bucket.append(piece)
        elements += piece.weight.numel()
    if bucket:
        yield bucket
