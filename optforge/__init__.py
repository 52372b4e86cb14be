"""A declarative training optimizer for PyTorch."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from optforge.errors import RecipeError

if TYPE_CHECKING:
    from optforge.api import apply_recipe
    from optforge.estimate.estimator import estimate
    from optforge.optim.adamw_8bit import AdamW8bit
    from optforge.optim.muon import Muon
    from optforge.plan.planner import plan
    from optforge.recipe.loading import load_recipe
    from optforge.recipe.recipe import Recipe
    from optforge.runtime.memory import track_memory
    from optforge.techniques.graphs import graphed
    from optforge.training.run import Run, load_runs, save_runs
    from optforge.verify.verdict import verify

__version__ = "0.1.0"
__all__ = ["Recipe", "RecipeError", "Run", "apply_recipe", "load_recipe"]
__all__ += ["AdamW8bit", "Muon", "estimate", "graphed", "load_runs", "plan", "save_runs", "track_memory", "verify"]

# Loaded on first use, so that `import optforge` does not import torch.
_HOMES = {"Recipe": "recipe.recipe", "load_recipe": "recipe.loading", "apply_recipe": "api", "Run": "training.run"}
_HOMES |= {"estimate": "estimate.estimator", "plan": "plan.planner", "verify": "verify.verdict"}
_HOMES |= {"graphed": "techniques.graphs", "track_memory": "runtime.memory"}
_HOMES |= {"AdamW8bit": "optim.adamw_8bit", "Muon": "optim.muon"}
_HOMES |= dict.fromkeys(("load_runs", "save_runs"), "training.run")


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the folder `estimate`, `plan` or `verify` would put it in the place of that function."""
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's function that names this package is pickled for the ranks."""
        return import_module, (__name__,)


sys.modules[__name__].__class__ = _Package


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'optforge' has no attribute {name!r}")
    return getattr(import_module(f"optforge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
