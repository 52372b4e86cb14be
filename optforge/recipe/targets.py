"""Imports and calls the user's own classes and functions, which a config names as in `model._target_=my.Net`."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from optforge.errors import RecipeError, first_line


def import_target(path: str, key: str) -> Any:
    """Returns the object at a dotted `path`, whose module is installed or lies in the working folder.

    `key` is the setting that named it, for the message if it cannot be imported.
    """
    working_folder = str(Path.cwd())
    if working_folder not in sys.path:
        sys.path.insert(0, working_folder)
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        raise RecipeError(
            f"{key}={path} cannot be imported: {first_line(error.__cause__ or error)}.\n"
            f"Give it as module.name, with the module installed or in {working_folder}."
        ) from None


def call_target(path: str, group: str, arguments: Mapping[str, Any], *first: Any, **offered: Any) -> Any:
    """Calls the class or function at `path`, and returns what it builds.

    Args:
        path: The value of the group's `_target_`.
        group: The config group, such as "model" or "optimizer", for messages.
        arguments: The keyword arguments that the user has set. One that has a `_target_` of its own is built first.
        *first: Positional arguments, such as an optimizer's parameters.
        **offered: Values that are passed only if the target has a parameter of that name, the user has not set it, and
            the value is not None.
    """
    target = import_target(path, f"{group}._target_")
    if not callable(target):
        raise RecipeError(f"{group}._target_={path} is not a class or a function. Name one that builds the {group}.")
    signature = inspect.signature(target)
    accepted = {name: value for name, value in offered.items() if name in signature.parameters and value is not None}
    keywords = {**accepted, **arguments}
    try:
        # Binding first tells a wrong argument from a TypeError inside the user's own code.
        signature.bind(*first, **keywords)
        keywords = instantiate(keywords, _convert_="all")
    except (TypeError, InstantiationException) as error:
        raise RecipeError(f"{path}: {first_line(error)}. Set its arguments as +{group}.NAME=VALUE.") from None
    return target(*first, **keywords)
