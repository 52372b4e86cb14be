"""Keeps autograd from holding on to what a block made of its gathered weights, which would undo the sharding.

Under autocast, a linear layer saves the bf16 copy of its fp32 weight for the backward pass. Resharding frees the fp32
weight but not that copy, so after the forward pass every rank would hold the full model in bf16. These hooks save the
parameter itself and how to derive the copy. The backward pass derives it again, once the weight is gathered again.
"""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.runtime import private


class _DerivedFromWeight(NamedTuple):
    """Stands for a view of a weight, or of its cast to `dtype`."""

    weight: nn.Parameter
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int | torch.SymInt


class _SavedAsItIs(NamedTuple):
    tensor: Tensor
    version: int


def saving_weights_themselves(by_address: Mapping[int, Tensor] | None = None) -> AbstractContextManager[Any]:
    """Returns a context in which autograd saves a weight in place of its cast.

    Args:
        by_address: Weights, by the address of their storage, that are saved in place of their views too. The caller
            may change it while the context is open.
    """
    pack = functools.partial(_pack, {} if by_address is None else by_address)
    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _pack(by_address: Mapping[int, Tensor], tensor: Tensor) -> _DerivedFromWeight | _SavedAsItIs:
    source = _source_of(tensor, by_address)
    if isinstance(source, nn.Parameter) and source.is_contiguous():
        return _DerivedFromWeight(source, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    # A parameter has to stay itself, because the back end swaps its data when it gathers it again. Any other tensor
    # is detached, or an output would keep its own graph alive.
    kept = tensor if tensor.is_leaf else tensor.detach()
    return _SavedAsItIs(kept, private.version(tensor))


def _source_of(tensor: Tensor, by_address: Mapping[int, Tensor]) -> Tensor | None:
    """Returns the weight that `tensor` is a cast or a view of, if there is one."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return None
    source = private.cast_source(tensor)
    if source is not None or not by_address:
        return source
    viewed = by_address.get(tensor.untyped_storage().data_ptr())
    if viewed is not None and viewed.dtype == tensor.dtype:
        return viewed
    return None


def _unpack(saved: _DerivedFromWeight | _SavedAsItIs) -> Tensor:
    if isinstance(saved, _DerivedFromWeight):
        return saved.weight.detach().to(saved.dtype).as_strided(saved.shape, saved.strides, saved.offset)
    if private.version(saved.tensor) != saved.version:  # Autograd does not check this for tensors that hooks hold.
        raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
    return saved.tensor
