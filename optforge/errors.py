"""The one error that users are meant to see, and helpers that word it."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class RecipeError(ValueError):
    """Something was refused. The message names the cause and the fix."""


class GivenUpError(Exception):
    """Another rank could not read its batch. The step has not begun on any rank."""


class TrainingStoppedError(RecipeError):
    """The request was sound, but the training cannot go on: the disk is full, or the weights are not finite."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """The nearest valid name, if one is near, and the list of them."""
    names = list(valid)
    near = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    listing = f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"
    return f"Did you mean '{near[0]}'? {listing}" if near else listing


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def file_problem(error: OSError, folder: object) -> str:
    cause = f"{error.strerror or first_line(error)}{f' ({error.filename})' if error.filename else ''}"
    fix = f"Check the room and the permissions in {folder}, or set another hydra.run.dir."
    return f"The job cannot go on: {cause}. {fix}"


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise RecipeError(
            f"{needed_by} needs {module}, which cannot be imported ({first_line(error)}).\n"
            f'Install it: pip install {module}, or pip install ".[{extra}]" in the optforge checkout.'
        ) from None
