"""micro_batch=auto: asks the estimator, for each shape of batch, how many samples fit at once."""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.analysis.estimate.coupling import coupling_in
from optforge.analysis.estimate.estimator import Estimator
from optforge.analysis.estimate.tracing import Workload
from optforge.errors import RecipeError, first_line
from optforge.recipe.recipe import Recipe
from optforge.reporting.console import size
from optforge.runtime.trees import layout
from optforge.training.pieces import micro_batch_size, samples_in


class AutoSize:
    """Make it before the recipe changes the model."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        recipe: Recipe,
        device: torch.device,
        ranks: int,
        options: dict[str, Any],
    ) -> None:
        self.recipe, self.device, self.ranks, self.options = recipe, device, ranks, options
        self.last: int | None = None
        self._sizes: dict[Hashable, int] = {}
        try:
            self._template = _without_weights(model)
        except (RuntimeError, TypeError) as error:
            raise RecipeError(
                f"micro_batch=auto traces a copy of the model, and {type(model).__name__} cannot be copied "
                f"({first_line(error)[:160]}). Give micro_batch a number."
            ) from None
        self._optimizer = _maker_of(optimizer, model)

    def __call__(self, inputs: Any, target: Any) -> int:
        if (key := layout((inputs, target))) not in self._sizes:
            self._sizes[key] = self._choose(inputs, target)
        self.last = self._sizes[key]
        return self.last

    def halve(self, inputs: Any, target: Any) -> bool:
        """After that batch ran out of memory. Returns whether there is a smaller size to try."""
        if self(inputs, target) == 1:
            return False
        try:
            coupling = None if self.recipe.allow_resplit else coupling_in(self._workload(inputs, target))
        except RecipeError:
            coupling = "it cannot be traced, so this is assumed"
        if coupling:
            raise RecipeError(f"The batch ran out of memory. {_kept(coupling)}") from None
        self._sizes[layout((inputs, target))] = half = (self(inputs, target) + 1) // 2
        warnings.warn(f"The step ran out of memory, and is redone with micro_batch={half}.", stacklevel=2)
        return True

    def _workload(self, inputs: Any, target: Any) -> Workload:
        own = Workload.of(lambda: self._template, lambda: (inputs, target), self._optimizer, **self.options)
        return replace(own, batch_size=own.batch_size * self.ranks // self.recipe.pipeline.depth)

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
            return micro_batch_size(None, samples_in(inputs, target), recipe.pipeline.depth)
        if found.verdict == "does not fit":
            coupling = coupling_in(workload) if chosen > 1 else None
            needed = f"{size(found.peak_reserved_bytes + found.context_bytes)} of {size(found.capacity_bytes)}"
            fix = _kept(coupling) if coupling else "Add checkpointing=full or sharding=full; task=plan finds what fits."
            raise RecipeError(f"micro_batch=auto finds no size that fits: micro_batch={chosen} needs {needed}. {fix}")
        return chosen


def _kept(coupling: str) -> str:
    return (
        f"The model couples the samples of a batch ({coupling}), so a split would change its results. "
        "Use checkpointing=full, or allow_resplit=true."
    )


def _without_weights(model: nn.Module) -> nn.Module:
    weights = {id(w): nn.Parameter(torch.empty_like(w, device="meta"), w.requires_grad) for w in model.parameters()}
    return copy.deepcopy(model, weights | {id(b): b if b.is_meta else b.to("cpu", copy=True) for b in model.buffers()})


def _maker_of(optimizer: torch.optim.Optimizer, model: nn.Module) -> Callable[[Any], torch.optim.Optimizer]:
    """Makes an optimizer like this one, with no state and no hooks, for the weights of a copy of the model."""
    places = {weight: index for index, weight in enumerate(model.parameters())}
    groups = [
        group | {"params": [places[w] for w in group["params"] if w in places]} for group in optimizer.param_groups
    ]
    hooks = [name for name, value in vars(optimizer).items() if isinstance(value, OrderedDict) and "hooks" in name]
    # A scheduler binds `step` to the instance.
    attributes = {
        name: value for name, value in vars(optimizer).items() if name not in ("step", "state", "param_groups")
    }
    kind, defaults = type(optimizer), dict(optimizer.defaults)

    def make(weights: Any) -> torch.optim.Optimizer:
        weights, other = list(weights), object.__new__(kind)
        vars(other).update(attributes, state=defaultdict(dict), defaults=dict(defaults))
        vars(other).update({name: OrderedDict() for name in hooks})
        other.param_groups = [group | {"params": [weights[index] for index in group["params"]]} for group in groups]
        return other

    return make
