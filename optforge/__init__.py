"""A declarative training optimizer for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optforge.errors import RecipeError

if TYPE_CHECKING:
    from optforge.analysis.estimate.estimator import estimate
    from optforge.analysis.plan.planner import plan
    from optforge.analysis.verify import verify
    from optforge.recipe.loading import load_recipe
    from optforge.recipe.recipe import Recipe
    from optforge.runtime.memory import track_memory
    from optforge.training.apply import apply_recipe
    from optforge.training.run import Run
    from optforge.transforms.graphs import graphed

__version__ = "0.1.0"
__all__ = [
    "Recipe",
    "RecipeError",
    "Run",
    "apply_recipe",
    "estimate",
    "graphed",
    "load_recipe",
    "plan",
    "track_memory",
    "verify",
]

# Loaded on first use, so that `import optforge` does not import torch.
_HOMES = {
    "Recipe": "recipe.recipe",
    "Run": "training.run",
    "apply_recipe": "training.apply",
    "estimate": "analysis.estimate.estimator",
    "plan": "analysis.plan.planner",
    "graphed": "transforms.graphs",
    "load_recipe": "recipe.loading",
    "track_memory": "runtime.memory",
    "verify": "analysis.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'optforge' has no attribute {name!r}")
    return getattr(import_module(f"optforge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
