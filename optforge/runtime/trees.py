"""Finds and replaces the tensors in whatever container a model takes or returns.

torch's pytree leaves out dataclasses and mappings that nobody registered, and real models use both.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def map_tensors(function: Callable[[Tensor], Any], tree: Any, _parents: tuple[int, ...] = ()) -> Any:
    """A copy of `tree` with `function` applied. A container in which nothing changed is returned as it is."""
    if isinstance(tree, Tensor):
        return function(tree)
    before = _children(tree)
    if not before or id(tree) in _parents:
        return tree
    after = {key: map_tensors(function, child, (*_parents, id(tree))) for key, child in before.items()}
    return tree if all(after[key] is child for key, child in before.items()) else _rebuilt(tree, after)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """The inverse of `tensors_in`."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), tree)


def signature_of(tree: Any) -> Hashable:
    """Equal for two trees that differ in nothing but the values inside their tensors."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    children = _children(tree)
    return (type(tree), *((key, signature_of(child)) for key, child in children.items())) if children else repr(tree)


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def _children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if isinstance(tree, nn.Module | type | FunctionType | ModuleType):
        return {}
    if is_dataclass(tree):
        return {name: getattr(tree, name) for name in tree.__dataclass_fields__}
    # Of other objects only direct tensors count: anything deeper, such as a cache, is state and not a value.
    return {name: value for name, value in getattr(tree, "__dict__", {}).items() if isinstance(value, Tensor)}


def _rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, list | tuple):
        values = list(children.values())
        return type(tree)._make(values) if hasattr(tree, "_make") else type(tree)(values)  # type: ignore[union-attr]
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children
    clone = copy.copy(tree)
    for key, child in children.items():
        if isinstance(clone, MutableMapping):
            clone[key] = child
        else:
            object.__setattr__(clone, key, child)
    return clone


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Flat. Of a single tensor it may be a view."""
    return torch.cat([tensor.flatten() for tensor in tensors]) if tensors[1:] else tensors[0].flatten()


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [part.view(t.shape) for part, t in zip(flat.split([t.numel() for t in tensors]), tensors, strict=True)]
