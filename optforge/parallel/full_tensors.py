"""Relates a rank's tensors to those of the plain model, under any combination of parallelisms.

A weight may be split twice: over the tensor-parallel ranks by its shard spec, and each of those parts again by the
back end. For example, with tensor_parallel=2 and sharding=full on four ranks, a row-wise weight of shape (8, 6) is
(8, 3) on each tensor-parallel rank, of which each data-parallel rank holds (4, 3).
"""

from torch import Tensor

from optforge.parallel.backend import Backend
from optforge.parallel.shards import Shard
from optforge.parallel.tensor.shard_spec import shard_spec_of


def full_tensor(backend: Backend, tensor: Tensor) -> Tensor:
    """Gathers an entry of the model's state dict. All ranks have to call it together."""
    unsharded = backend.unsharded(tensor)
    spec = shard_spec_of(tensor)
    return spec.gather(unsharded, backend.mesh.tensor_group) if spec else unsharded


def shard_of(backend: Backend, tensor: Tensor) -> Shard:
    """Returns what this rank holds of an entry of the state dict, or of one of the optimizer's parameters."""
    shard = backend.own_shard(tensor)
    spec = shard_spec_of(tensor)
    return spec.in_full_tensor(shard) if spec else shard
