"""Turns plain config values into frozen dataclasses, naming the key of any value that does not fit."""

import math
import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from optforge.errors import RecipeError, suggest

T = TypeVar("T")


@dataclass(frozen=True)
class Bounds:
    low: float
    high: float
    wording: str


Count = Annotated[int, Bounds(1, math.inf, "a whole number of 1 or more")]
Natural = Annotated[int, Bounds(0, 2**62, "a whole number of 0 or more")]
Positive = Annotated[float, Bounds(1e-300, math.inf, "a number above 0")]
NonNegative = Annotated[float, Bounds(0, 1e300, "a number of 0 or more")]
Fraction = Annotated[float, Bounds(0, 1 - 1e-12, "a number of at least 0 and below 1")]

_WORDING = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


class _MismatchError(Exception):
    pass


def parse(cls: type[T], values: Any, prefix: str = "") -> T:
    """Build `cls` from a mapping. A group may also be given as the bare name of its option."""
    hints = typing.get_type_hints(cls, include_extras=True)
    if not isinstance(values, Mapping):
        if get_origin(hints.get("name")) is not Literal:
            raise RecipeError(f"{prefix[:-1]} holds keys, not the value {values!r}. {suggest('', hints)}")
        values = {"name": values}
    known = {key: value for key, value in values.items() if key in hints}
    unknown = {key: value for key, value in values.items() if key not in hints}
    if "arguments" in hints and known.get("kind") == "custom":
        known["arguments"] = {**known.get("arguments", {}), **unknown}
    elif unknown:
        key = next(iter(unknown))
        raise RecipeError(f"Unknown key '{prefix}{key}'. {suggest(key, hints)}")
    for field in fields(cls):  # type: ignore[arg-type]
        if field.name not in known and field.default is field.default_factory is MISSING:
            raise RecipeError(
                f"The key '{prefix}{field.name}' is missing. Set it, or put `config` in your defaults list."
            )
    return cls(**{key: checked(hints[key], value, prefix + key) for key, value in known.items()})


def unparse(settings: Any) -> dict[str, Any]:
    """The plain values that `parse` would turn back into `settings`."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return {key: unparse(value) if is_dataclass(value) else value for key, value in values.items()}


def option_error(key: str, value: object, options: typing.Iterable[str]) -> RecipeError:
    if isinstance(value, bool) or str(value).lower() in ("true", "false", "on", "off", "yes", "no"):
        shown = str(value).lower()
        return RecipeError(f"{key} is not an on/off switch, so it cannot be {shown}. {suggest('', options)}")
    return RecipeError(f"Unknown option {key}={value}. {suggest(value, options)}")


def checked(hint: Any, value: Any, key: str) -> Any:
    if isinstance(hint, type) and is_dataclass(hint):
        return value if isinstance(value, hint) else parse(hint, value, key + ".")
    try:
        return _convert(hint, value)
    except _MismatchError:
        if get_origin(hint) is Literal:
            raise option_error(key.removesuffix(".name"), value, get_args(hint)) from None
        raise RecipeError(f"{key} must be {_describe(hint)}, not {value!r}.") from None


def _convert(hint: Any, value: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for member in args:
            try:
                return _convert(member, value)
            except _MismatchError:
                continue
    elif origin is Annotated:
        number = _convert(args[0], value)
        if args[1].low <= number <= args[1].high:
            return number
    elif origin is Literal:
        if isinstance(value, str) and value in args:
            return value
    elif origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if args[-1] is ... or len(items) == len(args):
            return tuple(_convert(args[0], item) for item in items)
    elif origin is dict:
        if isinstance(value, Mapping):
            return dict(value)
    elif type(value) is hint or (type(value) is int and hint in (float, str)):
        return hint(value) if value is not None else None
    raise _MismatchError


def _describe(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(member) for member in args)
    if origin is Annotated:
        return str(args[1].wording)
    if origin is Literal:
        return ", ".join(args)
    if origin is tuple:
        return f"a list{'' if args[-1] is ... else f' of {len(args)}'}, each {_describe(args[0])}"
    return "a mapping" if origin is dict else _WORDING[hint]
