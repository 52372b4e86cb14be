"""Keeps autograd from holding on to what a block made of its gathered weights, which would undo the sharding."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from optforge.runtime import private


def saving_weights_themselves(by_address: Mapping[int, Tensor] | None = None) -> AbstractContextManager[Any]:
    """Saves a weight in place of its cast, and those in `by_address` in place of their views too.

    The backward pass makes the cast or the view again, of the weight as it is gathered then.
    """
    pack = functools.partial(_pack, {} if by_address is None else by_address)
    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _pack(by_address: Mapping[int, Tensor], tensor: Tensor) -> tuple[Any, ...]:
    source = None
    if type(tensor) is Tensor and tensor.layout == torch.strided:
        source = private.cast_source(tensor)
        if source is None and by_address:
            viewed = by_address.get(tensor.untyped_storage().data_ptr())
            source = viewed if viewed is not None and viewed.dtype == tensor.dtype else None
    if isinstance(source, nn.Parameter) and source.is_contiguous():
        return source, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    # A parameter stays itself: the back end swaps its data when it gathers it again.
    return (tensor if tensor.is_leaf else tensor.detach()), private.version(tensor)


def _unpack(packed: tuple[Any, ...]) -> Tensor:
    if len(packed) == 2:
        tensor, version = packed
        if private.version(tensor) != version:  # autograd does not check this for tensors that hooks hold
            raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
        return tensor
    source, dtype, *geometry = packed
    return source.detach().to(dtype).as_strided(*geometry)
