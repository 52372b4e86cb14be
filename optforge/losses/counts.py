"""Adds up the micro-batches' losses, each weighted by its count, so that they give the loss of one big batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optforge.batches.micro_batches import Count
from optforge.errors import RecipeError
from optforge.losses.rule import Share
from optforge.runtime.devices import scalar
from optforge.runtime.world import World


@dataclass(frozen=True)
class Evaluation:
    """Over all ranks, and the same on each. Tensors, so that nothing waits for the device until they are read."""

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    count: Tensor | None = None  # of the items that the loss averaged


class LossCounts:
    """The sums over one update or one evaluation. Terms with different counts have a slot each, and sums the last.

    With one slot, the true total is needed only once every micro-batch has run. Until then each is divided by a
    nominal total of the same size, and a factor on the gradients makes up the difference. One factor cannot do that
    for several slots, so their totals are `foreseen`.
    """

    def __init__(self, world: World, nominal: float, *, training: bool = True, alone: bool = False) -> None:
        self.world, self.nominal, self.training, self.alone = world, nominal or 1.0, training, alone
        self.foreseen: Tensor | None = None
        self.metric_names: list[str] = []
        self.slots, self.sums = 1, False
        self.micro_batches = 0
        self.correction: Tensor | None = None  # of the gradients, once the update has found it
        self._scale: Tensor | None = None  # what the leading slot was divided by, if another stage did that
        self._totals: Tensor | None = None  # the count of the metrics, the metrics, the slots' values, their counts

    def add(self, shares: Sequence[Share], metrics: dict[str, Any], items: Count, padding: bool = False) -> Tensor:
        """Returns the loss to backpropagate. The metrics are means over `items`."""
        if self.micro_batches and sorted(metrics) != self.metric_names:
            raise RecipeError(
                f"loss_fn returned the metrics {self.metric_names} and then {sorted(metrics)}. "
                "Return the same each time."
            )
        self.metric_names, self.slots, self.micro_batches = sorted(metrics), len(shares), self.micro_batches + 1
        self.sums |= shares[-1].count is None
        figures = [1, *(metrics[name] for name in self.metric_names)]
        counts = [*[items] * len(figures), *[1 if share.count is None else share.count for share in shares] * 2]
        figures += [*(share.value if share.shown is None else share.shown for share in shares), *[1] * len(shares)]
        values, weights = self._stacked(figures), self._stacked([0] * len(counts) if padding else counts)
        weighted = torch.where(weights > 0, values * weights, 0)  # the mean of no items is NaN
        self._totals = weighted if self._totals is None else self._totals + weighted
        if self.alone or not self.training:
            return shares[0].value
        if self.foreseen is None:
            return shares[0].value * (weights[-1] * (self.world.size / self.nominal))
        portions = weights[-self.slots :] / torch.where(self.foreseen > 0, self.foreseen, 1)
        return (torch.stack([share.value.float() for share in shares]) * portions).sum() * self.world.size

    def foresee(self, counts: Sequence[Count]) -> None:
        """From this rank's totals of all slots but the sums'."""
        self.foreseen = torch.cat([self.world.sum(self._stacked(counts)), self._stacked([1])])

    @property
    def form(self) -> tuple[list[str], int, bool]:
        return self.metric_names, self.slots, self.sums

    def take_from(self, ranks: World, source: int, form: tuple[list[str], int, bool]) -> None:
        """For a pipeline, where only the last stage sees the loss."""
        self.metric_names, self.slots, self.sums = form
        size = 1 + len(self.metric_names) + 2 * self.slots
        scale = self._stacked([self.nominal]) if self.foreseen is None else self.foreseen[:1]
        message = torch.cat([self.totals, scale]) if ranks.rank == source else scale.new_empty(size + 1)
        ranks.copy_from_first(message, source)
        self._totals, self._scale = message[:-1], message[-1]

    @property
    def totals(self) -> Tensor:
        """This rank's. In an update they are summed over the ranks together with the gradient norm."""
        assert self._totals is not None
        return self._totals

    def finish(self, totals: Tensor | None = None) -> tuple[Evaluation, Tensor | None]:
        """The means over all ranks, and the factor that the gradients still need. `totals` are already summed."""
        totals = self.world.sum(self.totals) if totals is None else totals
        items, metrics, values, counts = totals.split([1, len(self.metric_names), self.slots, self.slots])
        means = torch.where(counts > 0, values / counts, 0)
        loss = means[:-1].sum() + values[-1] if self.sums else means[0]
        if not self.training:  # no figure at all is better than a perfect one
            loss = torch.where(counts.any(), loss, torch.nan)
        named = dict(zip(self.metric_names, metrics / items if self.metric_names else (), strict=True))
        result = Evaluation(loss, named, items[0])
        if self.alone:
            return result, None
        scale = self._scale
        if scale is None:
            scale = scalar(self.nominal, self.world.device) if self.foreseen is None else self.foreseen[0]
        if self.sums and self.slots == 1:
            return result, scale
        return result, torch.where((counts[0] > 0) & (scale > 0), scale / counts[0], 1.0)

    def _stacked(self, numbers: Sequence[Any]) -> Tensor:
        made: dict[int, Tensor] = {id(number): number for number in numbers}
        made = {key: scalar(number, self.world.device) for key, number in made.items()}
        return torch.stack([made[id(number)] for number in numbers])
