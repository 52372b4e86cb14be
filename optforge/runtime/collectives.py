"""Collectives inside a model's passes. The backward pass of each is its exact adjoint.

So whatever a rank computes, its gradients are its part of the gradient of all ranks' losses added up. No weight has to
know where in the model it is used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from optforge.runtime import private
from optforge.runtime.world import World

_ADJOINTS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}
_state = SimpleNamespace(shapes_only=False)


@dataclass(frozen=True)
class Ranks:
    size: int = 1
    rank: int = 0
    group: str | None = None  # its name; with none, the results have the right shapes and nothing travels

    @classmethod
    def of(cls, world: World, on_host: bool = False) -> "Ranks":
        if world.size == 1:
            return cls()
        group: Any = world.control if on_host else world.group or dist.group.WORLD
        return cls(world.size, world.rank, group.group_name)

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return tensor
        dim %= tensor.ndim
        return self._run("all_gather", tensor[None]).movedim(0, dim).flatten(dim, dim + 1)

    def gather_features(self, tensor: Tensor, size: int) -> Tensor:
        """Along the last dimension, whose whole `size` the ranks need not divide."""
        if self.size == 1:
            return tensor
        width, last = -(-size // self.size), tensor.ndim - 1
        whole = self.gather(padded(tensor, last, width - tensor.shape[-1]), last)
        return trimmed(whole, last, whole.shape[-1] - size).contiguous()

    def sum_own(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's part of the sum."""
        if self.size == 1:
            return tensor
        return self._run("reduce_scatter", tensor.unflatten(dim, (self.size, -1)).movedim(dim, 0)).squeeze(0)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._run("all_reduce", tensor)

    def trade(self, tensor: Tensor) -> Tensor:
        """Row n goes to rank n, and row n of the result comes from it."""
        return self._run("all_to_all", tensor)

    def own(self, tensor: Tensor, dim: int) -> Tensor:
        each = tensor.shape[dim] // self.size
        return tensor.narrow(dim, self.rank * each, each)

    def _run(self, kind: str, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        return _Collective.apply(tensor, kind, self.size, None if _state.shapes_only else self.group)


def padded(tensor: Tensor, dim: int, extra: int, value: float = 0) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, extra), value=value) if extra else tensor


def trimmed(tensor: Tensor, dim: int, extra: int) -> Tensor:
    return tensor.narrow(dim, 0, tensor.shape[dim] - extra) if extra else tensor


@contextmanager
def shapes_only() -> Iterator[None]:
    """For a trace, which the other ranks take no part in."""
    before, _state.shapes_only = _state.shapes_only, True
    try:
        yield
    finally:
        _state.shapes_only = before


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, size: int, group: str | None) -> Tensor:
        ctx.adjoint = _ADJOINTS.get(kind, kind), size, group
        return _send(tensor, kind, size, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _send(upstream, *ctx.adjoint), None, None, None


def _send(tensor: Tensor, kind: str, size: int, group: str | None) -> Tensor:
    tensor = tensor.contiguous()
    return _stand_in(tensor, kind, size) if group is None else private.collective(tensor, kind, size, group)


def _result_like(tensor: Tensor, kind: str, size: int) -> Tensor:
    rows = {"all_gather": size, "reduce_scatter": 1}.get(kind)
    return tensor.new_zeros(tensor.shape if rows is None else (rows, *tensor.shape[1:]))


_stand_in = torch.library.custom_op("optforge::collective", _result_like, mutates_args=())
_stand_in.register_fake(_result_like)
