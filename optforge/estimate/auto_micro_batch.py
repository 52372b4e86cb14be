"""micro_batch=auto: asks the estimator, for each shape of batch, how many samples fit at once."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from optforge.batches.micro_batches import micro_batch_size, samples_in
from optforge.errors import RecipeError
from optforge.estimate.estimator import Estimator
from optforge.estimate.trace_cache import coupling_of
from optforge.estimate.workload import Workload
from optforge.optim.joint import JointOptimizer
from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe
from optforge.reporting.console import size
from optforge.runtime import private
from optforge.runtime.trees import signature_of
from optforge.runtime.world import launched_ranks
from optforge.tracing.weightless import weightless_copy
from optforge.training.model_options import ModelOptions


class AutoSize:
    """Chooses a run's micro-batch size. It copies the model, so make it before the recipe changes that.

    Attributes:
        last: The size that it gave for the latest batch, or None before the first.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        recipe: Recipe,
        device: torch.device,
        options: ModelOptions,
    ) -> None:
        self.recipe = recipe
        self.device = device
        self.options = options
        self.ranks = launched_ranks()
        self.layout = Layout.of(recipe, self.ranks)
        self.last: int | None = None
        self._sizes: dict[Hashable, int] = {}  # by the shapes of a batch
        self._model = weightless_copy(model, "Give micro_batch a number, not auto.")
        self._make_optimizer = _optimizer_factory(optimizer, model)

    def __call__(self, inputs: Any, target: Any) -> int:
        """Returns the micro-batch size for this rank's batch. Only a new shape of batch is estimated."""
        shapes = signature_of((inputs, target))
        if shapes not in self._sizes:
            self._sizes[shapes] = self._choose(inputs, target)
        self.last = self._sizes[shapes]
        return self.last

    def halve(self, inputs: Any, target: Any) -> bool:
        """Halves the size after this batch ran out of memory, and tells whether there was a smaller size to try."""
        failed_size = self(inputs, target)
        if failed_size == 1:
            return False
        if not self.recipe.allow_resplit:
            try:
                coupling = coupling_of(self._workload(inputs, target))
            except RecipeError:
                coupling = "it cannot be traced, so this is assumed"
            if coupling:
                raise RecipeError(f"The batch ran out of memory. {_why_not_split(coupling)}") from None
        half = math.ceil(failed_size / 2)
        self._sizes[signature_of((inputs, target))] = half
        warnings.warn(f"The step ran out of memory, and is redone with micro_batch={half}.", stacklevel=2)
        return True

    def _workload(self, inputs: Any, target: Any) -> Workload:
        of_one_rank = Workload.of(lambda: self._model, lambda: (inputs, target), self._make_optimizer, self.options)
        # The optimizer's groups name the weights by their places, so a trace cannot leave blocks out.
        return replace(of_one_rank, batch_size=of_one_rank.batch_size * self.layout.data_ranks, may_shorten=False)

    def _choose(self, inputs: Any, target: Any) -> int:
        recipe = self.recipe
        workload = self._workload(inputs, target)
        estimator = Estimator(workload, "local", "roofline", self.device, recipe.memory_limit_gb)
        try:
            chosen = estimator.auto_micro_batch(recipe, self.ranks)
            estimate = estimator.estimate(replace(recipe, micro_batch=chosen, memory_limit_gb=None), self.ranks)
        except RecipeError as error:
            if recipe.memory_limit_gb:
                raise RecipeError(f"micro_batch=auto cannot keep to memory_limit_gb: {error}") from None
            warnings.warn(f"micro_batch=auto starts with the whole batch, since {error}", stacklevel=2)
            return micro_batch_size(None, samples_in(inputs, target), self.layout.pipeline)
        if estimate.verdict != "does not fit":
            return chosen

        coupling = coupling_of(workload) if chosen > 1 else None
        if coupling:
            fix = _why_not_split(coupling)
        else:
            fix = "Add checkpointing=full or sharding=full; task=plan finds what fits."
        needed = f"{size(estimate.peak_reserved_bytes + estimate.context_bytes)} of {size(estimate.capacity_bytes)}"
        raise RecipeError(f"micro_batch=auto finds no size that fits: micro_batch={chosen} needs {needed}. {fix}")


def _why_not_split(coupling: str) -> str:
    return (
        f"The model couples the samples of a batch ({coupling}), so a split would change its results. "
        "Use checkpointing=full, or allow_resplit=true."
    )


def _optimizer_factory(
    optimizer: torch.optim.Optimizer, model: nn.Module
) -> Callable[[Sequence[Tensor]], torch.optim.Optimizer]:
    """Returns a function that makes a like optimizer, with no state and no hooks, for the weights of a model's copy."""
    if isinstance(optimizer, JointOptimizer):
        factories = [_optimizer_factory(member, model) for member in optimizer.members]
        return lambda weights: JointOptimizer([make(weights) for make in factories])

    # Nothing that the function keeps may refer to the real weights, or it would keep them alive.
    places = {weight: place for place, weight in enumerate(model.parameters())}
    groups_by_place = []
    for group in optimizer.param_groups:
        own_places = [places[weight] for weight in group["params"] if weight in places]
        groups_by_place.append(group | {"params": own_places})
    template = private.copy_without_hooks(optimizer)
    template.state = defaultdict(dict)
    template.param_groups = []

    def make(weights: Sequence[Tensor]) -> torch.optim.Optimizer:
        made = private.copy_without_hooks(template)
        made.state = defaultdict(dict)
        made.defaults = dict(template.defaults)
        made.param_groups = [
            group | {"params": [weights[place] for place in group["params"]]} for group in groups_by_place
        ]
        return made

    return make
