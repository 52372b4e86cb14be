"""A declarative training optimizer for PyTorch.

A recipe says how to train: in which precision, with which sharding, checkpointing and kernels.

    recipe = optforge.load_recipe("precision=bf16", "checkpointing=full")
    with optforge.apply_recipe(model, optimizer, recipe, loss_fn=loss_fn) as run:
        result = run.step(inputs, target)

`verify` shows that a recipe still gives the same training, `estimate` predicts its memory and speed, and `plan`
searches for the best recipe.

The public names are imported on first use, so that `import optforge` does not import torch. A new one goes in three
places below: the imports for type checkers, `__all__` and `_MODULE_OF`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from optforge.errors import RecipeError

if TYPE_CHECKING:
    from optforge.api import apply_recipe
    from optforge.estimate.estimator import estimate
    from optforge.estimate.result import Estimate, RankMemory
    from optforge.losses.counts import Evaluation
    from optforge.optim.adamw_8bit import AdamW8bit
    from optforge.optim.muon import Muon
    from optforge.plan.candidates import Candidate, GpuChoice, Plan
    from optforge.plan.measure import Measurement
    from optforge.plan.planner import plan
    from optforge.recipe.loading import load_recipe
    from optforge.recipe.recipe import Recipe
    from optforge.runtime.memory import MemoryReading, track_memory
    from optforge.techniques.fusions.logprobs import token_logprobs
    from optforge.techniques.graphs import graphed
    from optforge.training.run import Run, load_runs, save_runs
    from optforge.training.update import StepResult
    from optforge.verify.differences import Check
    from optforge.verify.verdict import Verdict, verify

__version__ = "0.2.0"

__all__ = [
    "AdamW8bit",
    "Candidate",
    "Check",
    "Estimate",
    "Evaluation",
    "GpuChoice",
    "Measurement",
    "MemoryReading",
    "Muon",
    "Plan",
    "RankMemory",
    "Recipe",
    "RecipeError",
    "Run",
    "StepResult",
    "Verdict",
    "apply_recipe",
    "estimate",
    "graphed",
    "load_recipe",
    "load_runs",
    "plan",
    "save_runs",
    "token_logprobs",
    "track_memory",
    "verify",
]

_MODULE_OF = {
    # Recipes
    "Recipe": "optforge.recipe.recipe",
    "load_recipe": "optforge.recipe.loading",
    # Training
    "apply_recipe": "optforge.api",
    "Run": "optforge.training.run",
    "StepResult": "optforge.training.update",
    "Evaluation": "optforge.losses.counts",
    "load_runs": "optforge.training.run",
    "save_runs": "optforge.training.run",
    "token_logprobs": "optforge.techniques.fusions.logprobs",
    "AdamW8bit": "optforge.optim.adamw_8bit",
    "Muon": "optforge.optim.muon",
    # Verifying
    "verify": "optforge.verify.verdict",
    "Verdict": "optforge.verify.verdict",
    "Check": "optforge.verify.differences",
    # Estimating
    "estimate": "optforge.estimate.estimator",
    "Estimate": "optforge.estimate.result",
    "RankMemory": "optforge.estimate.result",
    # Planning
    "plan": "optforge.plan.planner",
    "Plan": "optforge.plan.candidates",
    "Candidate": "optforge.plan.candidates",
    "GpuChoice": "optforge.plan.candidates",
    "Measurement": "optforge.plan.measure",
    # Inference and memory
    "graphed": "optforge.techniques.graphs",
    "track_memory": "optforge.runtime.memory",
    "MemoryReading": "optforge.runtime.memory",
}


class _Package(ModuleType):
    """The class of this module. `estimate`, `plan` and `verify` are each a function and a subpackage."""

    def __setattr__(self, name: str, value: object) -> None:
        """Keeps Python from putting an imported subpackage in the place of the function of its name."""
        hides_a_function = name in _MODULE_OF and isinstance(value, ModuleType)
        if not hides_a_function:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Callable[[str], ModuleType], tuple[str]]:
        """Pickles the package by name, so that a user's function that refers to it can be sent to the ranks."""
        return import_module, (__name__,)


sys.modules[__name__].__class__ = _Package

# A type checker that saw a module's `__getattr__` would accept any name, a misspelt one too.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'optforge' has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
