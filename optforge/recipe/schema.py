"""Turns plain config values into frozen dataclasses, and names the key of any value that does not fit.

A dataclass's type hints are its schema. With the field `stages: Count`, the value 0 is refused with "pipeline.stages
must be a whole number of 1 or more, not 0." OmegaConf's own structured configs cannot do this job: they reject
`Literal` fields.

A hint may be `int`, `float`, `bool`, `str`, None, a number with `Bounds`, a `Literal` of strings, a tuple of one type,
a dict, a union of those, or another dataclass.
"""

import math
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from optforge.errors import RecipeError, suggest

T = TypeVar("T")


@dataclass(frozen=True)
class Bounds:
    """The range of a number, with both ends included, and the words for it in a message."""

    low: float
    high: float
    wording: str


Count = Annotated[int, Bounds(1, math.inf, "a whole number of 1 or more")]
Natural = Annotated[int, Bounds(0, 2**62, "a whole number of 0 or more")]
Positive = Annotated[float, Bounds(1e-300, math.inf, "a number above 0")]
NonNegative = Annotated[float, Bounds(0, 1e300, "a number of 0 or more")]
Fraction = Annotated[float, Bounds(0, 1 - 1e-12, "a number of at least 0 and below 1")]

_WORDING = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_UNIONS = (typing.Union, types.UnionType)
_SWITCH_WORDS = ("true", "false", "on", "off", "yes", "no")


class _MismatchError(Exception):
    """A value does not fit a type hint."""


def parse(cls: type[T], values: Any, prefix: str = "") -> T:
    """Builds the dataclass `cls` from config values, or raises a `RecipeError` that names the key at fault.

    Args:
        cls: A dataclass whose type hints say what each field accepts.
        values: A mapping of field names to values. For a group of a recipe, the bare name of an option will do.
        prefix: The dotted path of `values` in the config, such as "sharding.", for messages.
    """
    hints = typing.get_type_hints(cls, include_extras=True)
    if not isinstance(values, Mapping):
        is_group_of_options = get_origin(hints.get("name")) is Literal
        if not is_group_of_options:
            raise RecipeError(f"{prefix.removesuffix('.')} holds keys, not the value {values!r}. {suggest('', hints)}")
        values = {"name": values}

    known = {key: value for key, value in values.items() if key in hints}
    unknown = {key: value for key, value in values.items() if key not in hints}
    if "arguments" in hints and known.get("kind") == "custom":
        # A user's own model, data or optimizer gets the other keys as its arguments.
        known["arguments"] = {**known.get("arguments", {}), **unknown}
    elif unknown:
        key = next(iter(unknown))
        raise RecipeError(f"Unknown key '{prefix}{key}'. {suggest(key, hints)}")

    for field in fields(cls):  # type: ignore[arg-type]
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in known:
            raise RecipeError(
                f"The key '{prefix}{field.name}' is missing. Set it, or put `config` in your defaults list."
            )
    return cls(**{key: checked(hints[key], value, prefix + key) for key, value in known.items()})


def unparse(settings: Any) -> dict[str, Any]:
    """Returns the plain values that `parse` would turn back into the dataclass `settings`."""
    values = {}
    for field in fields(settings):
        value = getattr(settings, field.name)
        values[field.name] = unparse(value) if is_dataclass(value) else value
    return values


def checked(hint: Any, value: Any, key: str) -> Any:
    """Returns `value` converted to the type `hint`, or raises a `RecipeError` that names `key`."""
    if isinstance(hint, type) and is_dataclass(hint):
        return value if isinstance(value, hint) else parse(hint, value, key + ".")
    try:
        return _convert(hint, value)
    except _MismatchError:
        if get_origin(hint) is Literal:
            raise option_error(key.removesuffix(".name"), value, get_args(hint)) from None
        raise RecipeError(f"{key} must be {_describe(hint)}, not {value!r}.") from None


def option_error(key: str, value: object, options: Iterable[str]) -> RecipeError:
    """Returns the error for a `value` that is none of a key's `options`."""
    word = str(value).lower()
    if word in _SWITCH_WORDS:
        return RecipeError(f"{key} is not an on/off switch, so it cannot be {word}. {suggest('', options)}")
    return RecipeError(f"Unknown option {key}={value}. {suggest(value, options)}")


def _convert(hint: Any, value: Any) -> Any:
    """Returns `value` as the type `hint`, or raises `_MismatchError`."""
    origin = get_origin(hint)
    args = get_args(hint)
    if origin in _UNIONS:
        for member in args:
            try:
                return _convert(member, value)
            except _MismatchError:
                continue
    elif origin is Annotated:
        number_type, bounds = args
        number = _convert(number_type, value)
        if bounds.low <= number <= bounds.high:
            return number
    elif origin is Literal:
        if isinstance(value, str) and value in args:
            return value
    elif origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]  # A single value stands for a list of one.
        has_any_length = args[-1] is ...
        if has_any_length or len(items) == len(args):
            return tuple(_convert(args[0], item) for item in items)
    elif origin is dict:
        if isinstance(value, Mapping):
            return dict(value)
    elif type(value) is hint:  # `isinstance` would take a bool for an int.
        return value
    elif type(value) is int and hint in (float, str):  # Hydra reads `clip_norm=1` and `logger.name=7` as ints.
        return hint(value)
    raise _MismatchError


def _describe(hint: Any) -> str:
    """Returns the words for the values that fit `hint`, such as "a whole number of 1 or more or null"."""
    origin = get_origin(hint)
    args = get_args(hint)
    if origin in _UNIONS:
        return " or ".join(_describe(member) for member in args)
    if origin is Annotated:
        _, bounds = args
        return bounds.wording
    if origin is Literal:
        return ", ".join(args)
    if origin is tuple:
        length = "" if args[-1] is ... else f" of {len(args)}"
        return f"a list{length}, each {_describe(args[0])}"
    if origin is dict:
        return "a mapping"
    return _WORDING[hint]
