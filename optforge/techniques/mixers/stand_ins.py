"""Puts the functions of told_kernels.py in the place of a `transformers` family's own, while the model runs.

Like the rotary function, the kernels of recurrent layers are globals of each family's file. They hand a call to a
package such as flash-linear-attention. Without that package, or on a CPU, they run plain code, and raise an error if
they are told about records. So each global is replaced by a *stand-in* that takes the same arguments. At any other
time, and so for any other model, it is the family's own.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from optforge.kernels import private
from optforge.runtime.quiet import no_logging
from optforge.techniques.mixers.records import Records
from optforge.techniques.mixers.told_kernels import stand_in_for


class StandIn(NamedTuple):
    """A function that takes the place of the `original` global `name` in a family's `namespace`."""

    namespace: dict[str, Any]
    name: str
    original: Callable[..., Any]
    function: Callable[..., Any]


_known: dict[type[nn.Module], list[StandIn]] = {}


def stand_ins_in(model: nn.Module) -> list[StandIn]:
    """Returns the stand-ins for all the layers of a model, or of a part of one."""
    classes = {type(module) for module in model.modules()}
    return [stand_in for kind in classes for stand_in in _stand_ins_of(kind)]


def _stand_ins_of(kind: type[nn.Module]) -> list[StandIn]:
    """Returns a stand-in for each known function that the class's forward method calls, directly or not."""
    if kind not in _known:
        found = []
        for namespace, name in _called_globals(kind.forward, seen=set()):
            original = _original_of(namespace[name])
            function = _stand_in_for(original)
            if function is not None:
                found.append(StandIn(namespace, name, original, function))
        _known[kind] = found
    return _known[kind]


@contextmanager
def standing_in(stand_ins: list[StandIn]) -> Iterator[None]:
    """Puts the stand-ins in their places, unless they are there already."""
    placed = []
    for stand_in in stand_ins:
        if stand_in.namespace.get(stand_in.name) is stand_in.original:
            stand_in.namespace[stand_in.name] = stand_in.function
            placed.append(stand_in)
    try:
        yield
    finally:
        for stand_in in placed:
            stand_in.namespace[stand_in.name] = stand_in.original


def told_about(records: Records, rows: int, length: int) -> dict[str, Tensor]:
    """Returns the keyword arguments by which a layer of `transformers` is told where its records begin."""
    return {"seq_idx": records.seq_idx(rows, length), "cu_seq_lens_q": records.cu_seqlens}


def _original_of(value: Any) -> Any:
    """Returns the family's own global, should a stand-in be in its place."""
    return getattr(value, "stands_in_for", value)


def _python_function(value: Any) -> Any:
    """Returns the function that a global stands for, without its decorators, or None."""
    value = _original_of(value)
    if isinstance(value, nn.Module):  # With the `kernels` package installed, transformers wraps functions in modules.
        enclosed = inspect.getclosurevars(type(value).forward).nonlocals.values()
        value = next(filter(inspect.isfunction, enclosed), None)
    if not inspect.isfunction(value):
        return None
    return inspect.unwrap(value)


def _called_globals(caller: Any, seen: set[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the namespace and the name of each function of the same file that `caller` can reach."""
    function = _python_function(caller)
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers"):
        return
    namespace = function.__globals__
    for name in function.__code__.co_names:
        called = _python_function(namespace.get(name))
        if name not in seen and getattr(called, "__globals__", None) is namespace:
            seen.add(name)
            yield namespace, name
            yield from _called_globals(called, seen)


@functools.cache
def _stand_in_for(original: Callable[..., Any]) -> Callable[..., Any] | None:
    with private.outside_the_step(), no_logging():
        stand_in: Any = stand_in_for(original, _python_function(original))
    if stand_in is not None:
        stand_in.stands_in_for = original
    return stand_in
