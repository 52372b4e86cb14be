"""micro_batch=auto: asks the estimator, for each shape of batch, how many samples fit at once."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.batches.micro_batches import micro_batch_size, samples_in
from optforge.errors import RecipeError
from optforge.estimate.estimator import Estimator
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
    """Make it before the recipe changes the model."""

    def __init__(
        self, model: nn.Module, optimizer: Any, recipe: Recipe, device: torch.device, options: ModelOptions
    ) -> None:
        self.recipe, self.device, self.ranks, self.options = recipe, device, launched_ranks(), options
        self.layout = Layout.of(recipe, self.ranks)
        self.last: int | None = None
        self._sizes: dict[Hashable, int] = {}
        self._template = weightless_copy(model, "Give micro_batch a number, not auto.")
        self._optimizer = _maker_of(optimizer, model)

    def __call__(self, inputs: Any, target: Any) -> int:
        if (key := signature_of((inputs, target))) not in self._sizes:
            self._sizes[key] = self._choose(inputs, target)
        self.last = self._sizes[key]
        return self.last

    def halve(self, inputs: Any, target: Any) -> bool:
        """After that batch ran out of memory. Returns whether there is a smaller size to try."""
        if self(inputs, target) == 1:
            return False
        try:
            coupling = None if self.recipe.allow_resplit else self._workload(inputs, target).coupling()
        except RecipeError:
            coupling = "it cannot be traced, so this is assumed"
        if coupling:
            raise RecipeError(f"The batch ran out of memory. {_kept(coupling)}") from None
        self._sizes[signature_of((inputs, target))] = half = (self(inputs, target) + 1) // 2
        warnings.warn(f"The step ran out of memory, and is redone with micro_batch={half}.", stacklevel=2)
        return True

    def _workload(self, inputs: Any, target: Any) -> Workload:
        own = Workload.of(lambda: self._template, lambda: (inputs, target), self._optimizer, self.options)
        return replace(own, batch_size=own.batch_size * self.layout.data_ranks, may_shorten=False)

    def _choose(self, inputs: Any, target: Any) -> int:
        recipe, workload = self.recipe, self._workload(inputs, target)
        estimator = Estimator(workload, "local", "roofline", self.device, recipe.memory_limit_gb)
        try:
            chosen = estimator.auto_micro_batch(recipe, self.ranks)
            found = estimator.estimate(replace(recipe, micro_batch=chosen, memory_limit_gb=None), self.ranks)
        except RecipeError as error:
            if recipe.memory_limit_gb:
                raise RecipeError(f"micro_batch=auto cannot keep to memory_limit_gb: {error}") from None
            warnings.warn(f"micro_batch=auto starts with the whole batch, since {error}", stacklevel=2)
            return micro_batch_size(None, samples_in(inputs, target), self.layout.pipeline)
        if found.verdict == "does not fit":
            coupling = workload.coupling() if chosen > 1 else None
            needed = f"{size(found.peak_reserved_bytes + found.context_bytes)} of {size(found.capacity_bytes)}"
            fix = _kept(coupling) if coupling else "Add checkpointing=full or sharding=full; task=plan finds what fits."
            raise RecipeError(f"micro_batch=auto finds no size that fits: micro_batch={chosen} needs {needed}. {fix}")
        return chosen


def _kept(coupling: str) -> str:
    fix = "Use checkpointing=full, or allow_resplit=true."
    return f"The model couples the samples of a batch ({coupling}), so a split would change its results. {fix}"


def _maker_of(optimizer: torch.optim.Optimizer, model: nn.Module) -> Callable[[Any], torch.optim.Optimizer]:
    """Makes an optimizer like this one, with no state and no hooks, for the weights of a copy of the model."""
    if isinstance(optimizer, JointOptimizer):
        makers = [_maker_of(member, model) for member in optimizer.members]
        return lambda weights: JointOptimizer([make(weights) for make in makers])
    places = {weight: index for index, weight in enumerate(model.parameters())}
    groups = [each | {"params": [places[w] for w in each["params"] if w in places]} for each in optimizer.param_groups]
    template = private.copy_without_hooks(optimizer)
    template.state, template.param_groups = defaultdict(dict), []  # or they would keep the weights alive

    def make(weights: Any) -> torch.optim.Optimizer:
        weights, other = list(weights), private.copy_without_hooks(template)
        other.state, other.defaults = defaultdict(dict), dict(template.defaults)
        other.param_groups = [group | {"params": [weights[index] for index in group["params"]]} for group in groups]
        return other

    return make
