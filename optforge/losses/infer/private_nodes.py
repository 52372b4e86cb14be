"""Reads single autograd nodes through torch's private attributes. tests/losses/test_losses.py holds torch to them."""

import ctypes
import functools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.losses.infer.terms import Node

LONGEST_CHAIN = 12  # No search goes further than this beneath a reduction, or it would walk the whole model.


class _WrappedNumber(NamedTuple):
    narrower_dtype: torch.dtype
    c_type: Any


_WRAPPED_NUMBERS = {
    torch.int64: _WrappedNumber(torch.int32, ctypes.c_int64),
    torch.float64: _WrappedNumber(torch.float32, ctypes.c_double),
}


def kind_of(node: Node) -> str:
    """Returns the operation that a node differentiates: "Div" for a `DivBackward0`."""
    return _without_suffix(node.name())


def inputs_of(node: Node) -> list[Node]:
    """Returns the nodes of the operands that have gradients."""
    return [child for child, _ in node.next_functions if child is not None]


def first_input(node: Node) -> Node:
    """Returns the node of the first operand that has a gradient."""
    return inputs_of(node)[0]


def chain_from(node: Node) -> Iterator[Node]:
    """Yields `node`, its first input, that one's first input, and so on."""
    for _ in range(LONGEST_CHAIN):
        yield node
        inputs = inputs_of(node)
        if not inputs:
            return
        node = inputs[0]


def input_shape(node: Node) -> tuple[int, ...]:
    """Returns the shape of the first operand that has a gradient."""
    child, output_index = next((child, index) for child, index in node.next_functions if child is not None)
    return tuple(child._input_metadata[output_index].shape)


def leaf_of(node: Node) -> Tensor | None:
    """Returns the tensor whose gradient `node` accumulates, or None if it is no leaf's node."""
    return getattr(node, "variable", None)


def ignore_index_of(node: Node) -> int:
    """Returns the `ignore_index` of an `NllLoss` node."""
    return signed(node._saved_ignore_index)


def signed(number: int) -> int:
    """Restores the sign of a saved integer, which autograd shows as an unsigned one."""
    return ctypes.c_int64(number).value


def identity_of(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for two tensors that view the same memory in the same way."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def number_or_tensor(value: Tensor | float) -> Tensor | float:
    """Returns a saved operand as the user wrote it: the `4` of `loss / 4` as a number, and a real tensor as it is.

    Autograd saves a Python number as a 64-bit tensor on the host. Unlike a real tensor, that one yields to a narrower
    dtype in type promotion, which tells the two apart.
    """
    if not isinstance(value, Tensor) or not value.is_cpu or value.ndim or value.dtype not in _WRAPPED_NUMBERS:
        return value
    wrapped = _WRAPPED_NUMBERS[value.dtype]
    if torch.result_type(value, _example_of(wrapped.narrower_dtype)) != wrapped.narrower_dtype:
        return value
    # `item()` would go through the dispatcher, where a tracer or a guard against host reads would see it.
    return wrapped.c_type.from_address(value.data_ptr()).value


def collectives_so_far() -> int:
    """Returns a number that goes up with each collective that this process starts."""
    if not torch.distributed.is_available():
        return 0
    total = 0
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        for device in group._device_types:
            backend: Any = group._get_backend(device)
            if backend.name() in ("gloo", "nccl"):
                total += backend._get_sequence_number_for_group()
    return total


@functools.cache
def _example_of(dtype: torch.dtype) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.empty((), dtype=dtype, device="cpu")


@functools.cache
def _without_suffix(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name)
