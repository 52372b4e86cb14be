"""Resolves `_target_` paths, from the working folder too."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from optforge.errors import RecipeError, first_line


def import_target(path: str, key: str) -> Any:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        raise RecipeError(
            f"{key}={path} cannot be imported: {first_line(error.__cause__ or error)}.\n"
            f"Give it as module.name, with the module installed or in {Path.cwd()}."
        ) from None


def call_target(path: str, group: str, arguments: Mapping[str, Any], *first: Any, **offered: Any) -> Any:
    """`offered` values are passed only if the target has arguments of those names."""
    target = import_target(path, f"{group}._target_")
    if not callable(target):
        raise RecipeError(f"{group}._target_={path} is not a class or a function. Name one that builds the {group}.")
    signature = inspect.signature(target)
    arguments = {**{k: v for k, v in offered.items() if k in signature.parameters and v is not None}, **arguments}
    try:
        signature.bind(*first, **arguments)
        arguments = instantiate(arguments, _convert_="all")  # an argument may have a _target_ of its own
    except (TypeError, InstantiationException) as error:
        raise RecipeError(f"{path}: {first_line(error)}. Set its arguments as +{group}.NAME=VALUE.") from None
    return target(*first, **arguments)
