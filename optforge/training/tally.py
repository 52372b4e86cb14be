"""Weights each piece's loss by the items that it averaged, so that the pieces add up to one big batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private
from optforge.runtime.devices import scalar
from optforge.runtime.world import World
from optforge.training.pieces import Piece


@dataclass(frozen=True)
class Evaluation:
    """Over all ranks, and the same on each. Tensors, so that nothing waits for the device until they are read."""

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Scored:
    loss: Tensor
    metrics: dict[str, Any]
    averaged_items: Tensor | str | None  # as the loss's own graph tells: a count, "sum" or unknown


def score(output: Any, target: Any, loss_fn: Any) -> Scored:
    if loss_fn is not None:
        value = loss_fn(output, target)
    else:
        value = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss, metrics = value if loss_fn and isinstance(value, tuple) and len(value) == 2 else (value, {})
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not isinstance(metrics, Mapping):
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        if loss_fn is not None:
            raise RecipeError(f"loss_fn has to return a mean, or (mean, {{name: mean}}); it returned {found}.")
        raise RecipeError(f"The model returned no loss (got {found}). Pass loss_fn to apply_recipe, or pass labels.")
    return Scored(loss.reshape(()) if loss.ndim else loss, dict(metrics), private.averaged_items(loss))


class Tally:
    """The sums over one update or one evaluation.

    The true total is known only once every piece has run. Until then the pieces are divided by a nominal total of the
    same size, and `correction` makes up the difference.
    """

    def __init__(self, world: World, nominal: float, *, sums: bool, trusts_counts: bool, alone: bool = False) -> None:
        self.world, self.nominal, self.sums = world, nominal or 1.0, sums
        self._trusts_counts, self._alone = trusts_counts, alone
        self._totals: Tensor | None = None
        self.metric_names: list[str] = []

    def add(self, piece: Piece, scored: Scored) -> Tensor:
        """Returns the loss to backpropagate."""
        device, loss, metrics = self.world.device, scored.loss, scored.metrics
        if self._totals is not None and sorted(metrics) != self.metric_names:
            raise RecipeError(
                f"loss_fn returned the metrics {self.metric_names} and then {sorted(metrics)}. "
                "Return the same each time."
            )
        self.metric_names = sorted(metrics)
        numbers: list[Any] = [1, loss, *(metrics[name] for name in self.metric_names)]
        values = torch.stack([scalar(number, device) for number in numbers])
        if self._alone:
            self._totals = values
            return loss
        observed = None if self._trusts_counts else scored.averaged_items
        self.sums |= isinstance(observed, str)
        count = scalar(0 if piece.padding else observed if isinstance(observed, Tensor) else piece.count, device)
        weighted = values * count
        weight = count
        if self.sums:
            weight = scalar(not piece.padding, device)
            weighted[1] = values[1] * weight
        weighted = torch.where(weight > 0, weighted, 0)  # the mean of no items is NaN
        self._totals = weighted if self._totals is None else self._totals + weighted
        return loss * (weight * (self.world.size / self.nominal))

    def take_from(self, ranks: World, source: int) -> None:
        """For a pipeline, where only the last stage sees the loss."""
        own = None if self._totals is None else self._totals.cpu()
        totals, self.metric_names, self.sums = ranks.broadcast((own, self.metric_names, self.sums), source)
        self._totals = totals.to(self.world.device)

    @property
    def totals(self) -> Tensor:
        """This rank's. In an update they are summed over the ranks together with the gradient norm."""
        assert self._totals is not None
        return self._totals

    def finish(self, totals: Tensor | None = None) -> tuple[Evaluation, Tensor | None]:
        """The means over all ranks, and the factor that the gradients still need. `totals` are already summed."""
        totals = self.world.sum(self.totals) if totals is None else totals
        if self._alone:
            return Evaluation(totals[1], dict(zip(self.metric_names, totals[2:], strict=True))), None
        means = totals / totals[0]
        result = Evaluation(totals[1] if self.sums else means[1], dict(zip(self.metric_names, means[2:], strict=True)))
        if self.sums:
            return result, scalar(self.nominal, self.world.device)
        return result, torch.where(totals[0] > 0, self.nominal / totals[0], 1.0)
