"""Finds and replaces the tensors in whatever container a model takes or returns.

A "tree" is a tensor, or any nesting of lists, tuples, mappings and dataclasses. torch's own pytree is not used, because
it leaves out dataclasses and mappings that nobody has registered, and real models use both.

    batch = {"ids": ids, "extra": (mask, 3)}
    tensors_in(batch)                      # [ids, mask]
    map_tensors(torch.Tensor.cuda, batch)  # {"ids": ids.cuda(), "extra": (mask.cuda(), 3)}
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def map_tensors(function: Callable[[Tensor], Any], tree: Any, _ancestors: tuple[int, ...] = ()) -> Any:
    """Returns a copy of `tree` with `function` applied to each tensor.

    A container in which nothing has changed is returned as it is. `_ancestors` has the ids of the enclosing containers,
    so that one which holds itself is not entered again.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    children = _children(tree)
    if not children or id(tree) in _ancestors:
        return tree
    ancestors = (*_ancestors, id(tree))
    mapped = {key: map_tensors(function, child, ancestors) for key, child in children.items()}
    if all(mapped[key] is child for key, child in children.items()):
        return tree
    return _with_children(tree, mapped)


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns the tensors in `tree`, depth first."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return found


def with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """Returns a copy of `tree` with `tensors` in place of its own, in the order of `tensors_in`."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), tree)


def signature_of(tree: Any) -> Hashable:
    """Returns a key that is equal for two trees that differ in nothing but the values inside their tensors."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    children = _children(tree)
    if not children:
        return repr(tree)
    signatures = [(key, signature_of(child)) for key, child in children.items()]
    return (type(tree), *signatures)


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the `args` and `kwargs` with which a model is called on a batch's `inputs`.

    A mapping gives keyword arguments, a tuple or a list gives positional ones, and anything else is the one argument.
    """
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    return (inputs,), {}


def _children(tree: Any) -> dict[Any, Any]:
    """Returns what a container holds, by key, index or attribute name. A leaf gives an empty dict."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if isinstance(tree, nn.Module | type | FunctionType | ModuleType):
        return {}
    if is_dataclass(tree):
        return {name: getattr(tree, name) for name in tree.__dataclass_fields__}
    # Of any other object only the direct tensors count. Anything deeper, such as a cache, is state and not a value.
    return {name: value for name, value in getattr(tree, "__dict__", {}).items() if isinstance(value, Tensor)}


def _with_children(tree: Any, children: dict[Any, Any]) -> Any:
    """Returns a container like `tree` that holds `children`."""
    if isinstance(tree, list | tuple):
        container_class: Any = type(tree)
        values = list(children.values())
        is_named_tuple = hasattr(tree, "_make")
        return container_class._make(values) if is_named_tuple else container_class(values)
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children  # There is no general way to build a read-only mapping, so it becomes a dict.
    clone = copy.copy(tree)
    for key, child in children.items():
        if isinstance(clone, MutableMapping):
            clone[key] = child
        else:
            object.__setattr__(clone, key, child)  # This works on a frozen dataclass too.
    return clone


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or a plain tensor itself. The result is detached, and is not a copy."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the values of all `tensors` in one flat tensor. For a single tensor it may be a view."""
    if len(tensors) == 1:
        return tensors[0].flatten()
    return torch.cat([tensor.flatten() for tensor in tensors])


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns views of `flat` in the shapes of `tensors`. It is the inverse of `joined`."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
