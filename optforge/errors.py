"""The errors that optforge raises on purpose, and helpers that word their messages."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any

_MOST_NAMES_LISTED = 30


class RecipeError(ValueError):
    """optforge refused a request. The message names the cause and the fix.

    It is raised for a setting that is unknown or out of range, for options that cannot be combined, for a model, data
    or device that a recipe cannot handle, and for a misuse of a `Run`. A recipe is applied as asked or refused with
    this error; it never turns into another recipe.

    It is a `ValueError`. The command line prints its message without a traceback, and exits with status 2.
    """


class TrainingStoppedError(RecipeError):
    """The request was sound, but the training cannot go on: the disk is full, or the weights are not finite.

    A job that ends with it has the status "failed", where any other `RecipeError` gives "refused".
    """


class GivenUpError(Exception):
    """Another rank could not read its batch, so this rank gives up the step too. No rank has begun the step."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the nearest valid name, if any, and a list of them."""
    names = list(valid)
    ending = ", ..." if len(names) > _MOST_NAMES_LISTED else "."
    listing = f"Choose from: {', '.join(names[:_MOST_NAMES_LISTED])}{ending}"
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    if not nearest:
        return listing
    return f"Did you mean '{nearest[0]}'? {listing}"


def first_line(error: BaseException) -> str:
    """Returns the first line of an exception's message, or the name of its class if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def file_problem(error: OSError, folder: object) -> str:
    """Returns the message for a job that cannot write in its output `folder`."""
    cause = error.strerror or first_line(error)
    if error.filename:
        cause += f" ({error.filename})"
    fix = f"Check the room and the permissions in {folder}, or set another hydra.run.dir."
    return f"The job cannot go on: {cause}. {fix}"


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Imports an optional dependency, or raises a `RecipeError` that says how to install it.

    Args:
        module: The module to import, such as "peft".
        extra: The extra in pyproject.toml that installs it.
        needed_by: The setting that needs it, such as "model.lora". The message begins with this.
    """
    try:
        return import_module(module)
    except ImportError as error:
        raise RecipeError(
            f"{needed_by} needs {module}, which cannot be imported ({first_line(error)}).\n"
            f'Install it: pip install {module}, or pip install ".[{extra}]" in the optforge checkout.'
        ) from None
