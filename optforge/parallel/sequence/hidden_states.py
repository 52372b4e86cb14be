"""Finds the hidden states among a module's arguments and results, for the hooks that redistribute them."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from optforge.runtime.trees import tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # The args and kwargs of a call, as a forward pre-hook returns them.


def map_hidden_input(change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Applies `change` to the first tensor argument.

    A tensor that is passed several times, as in `attention(x, x, x)`, is changed once and replaced everywhere.
    """
    hidden = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    changed = change(hidden)
    new_args = tuple(changed if value is hidden else value for value in args)
    new_kwargs = {name: changed if value is hidden else value for name, value in kwargs.items()}
    return new_args, new_kwargs


def shared_between_blocks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of a block in which it may leave tensors for later blocks.

    Gemma 4 hands its keys and values on in such a mapping. A block that was given a copy would write into that copy.
    """
    mappings = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    others = [value for name, value in kwargs.items() if name not in mappings]
    has_other_input = bool(tensors_in((args, others)))
    return mappings if has_other_input else {}


def map_hidden_output(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Applies `change` to a module's output, or to its first entry if it is a tuple."""
    if isinstance(output, tuple):
        return (change(output[0]), *output[1:])
    return change(output)
