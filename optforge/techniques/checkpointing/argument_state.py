"""Rewinds the objects that a checkpointed block is given, such as a key/value cache, for its recomputation.

A block may write to its arguments. XLM's attention appends its keys to a cache that the model always makes, and Gemma 4
puts its keys into a dict for later layers to read. Run again, the first would find its keys there already, and the
second would replace keys that are still in use. So what each list, dict and object holds is noted before the forward
pass. The recomputation finds them that way, and whatever it writes to them is taken back.

Only references are noted. No tensor is copied, and each object keeps its identity.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor

# This reaches the tensors of an encoder-decoder cache, and bounds the search in an object that refers to everything.
_DEEPEST = 6

Container = list[Any] | dict[Any, Any]


class ArgumentState:
    """What the containers among `arguments`, and those inside them, hold now. An object counts by its `__dict__`."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._containers: dict[int, Container] = {}
        for argument in arguments:
            self._collect(argument, depth=1)
        self._contents = self._present_contents()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Runs its body with the containers as they were, and then puts back what they hold now."""
        present = self._present_contents()
        self._fill(self._contents)
        try:
            yield
        finally:
            self._fill(present)

    def _collect(self, value: Any, depth: int) -> None:
        # A callable, such as a module or a class, is code and not an argument's state.
        if depth > _DEEPEST or isinstance(value, Tensor | ModuleType) or callable(value):
            return
        if not isinstance(value, list | dict | tuple):
            value = getattr(value, "__dict__", ())
        if id(value) in self._containers:
            return
        if isinstance(value, list | dict):
            self._containers[id(value)] = value
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            self._collect(item, depth + 1)

    def _present_contents(self) -> list[list[Any]]:
        return [_items(container) for container in self._containers.values()]

    def _fill(self, contents: list[list[Any]]) -> None:
        for container, items in zip(self._containers.values(), contents, strict=True):
            # One that has not changed is not written to, since it may be read-only, as a model's output is.
            if list(map(id, _items(container))) == list(map(id, items)):
                continue
            if isinstance(container, list):
                container[:] = items
            else:
                container.clear()
                container.update(zip(items[::2], items[1::2], strict=True))


def _items(container: Container) -> list[Any]:
    """Returns a list's items, or a dict's keys and values in turn."""
    if isinstance(container, list):
        return list(container)
    return [part for item in container.items() for part in item]
