"""Gradient arithmetic that all back ends share. It takes dense, sparse and DTensor gradients alike."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from optforge.parallel.tensor.shard_spec import shard_spec_of
from optforge.runtime import private
from optforge.runtime.trees import joined, split_like
from optforge.runtime.world import World


def norm_of(gradients: Iterable[Tensor], device: torch.device) -> Tensor:
    """Returns the 2-norm of what this rank holds of the gradients, as an fp32 scalar on `device`."""
    # A sparse gradient may list a row several times, and those entries have to be added before they are squared.
    coalesced = (gradient.coalesce() if gradient.is_sparse else gradient for gradient in gradients)
    norms = [torch.stack(private.norms(group)).to(device, torch.float32) for group in _foreach_groups(coalesced)]
    if not norms:
        return torch.zeros((), device=device)
    return torch.linalg.vector_norm(torch.cat(norms))


def scale_gradients(gradients: Iterable[Tensor], factor: Tensor) -> None:
    """Multiplies the gradients by the scalar `factor`, in place."""
    for group in _foreach_groups(gradients):
        private.scale_(group, factor.to(group[0].device))


def sum_over_tensor_ranks(weights: Iterable[Tensor], world: World) -> None:
    """Completes the gradients of the weights that all tensor-parallel ranks hold in full, such as those of a norm.

    Each rank has the part of such a gradient that comes from its own tokens. It takes one collective for each dtype.
    """
    gradients = [weight.grad for weight in weights if weight.grad is not None and not shard_spec_of(weight)]
    for group in _foreach_groups(gradients):
        summed = world.sum(joined(group).to(world.device))
        private.copy_each_(group, split_like(summed, group))


def average_gradient(weight: Tensor, world: World, sparse: bool) -> None:
    """Averages the gradient of a parameter that every rank holds in full, and that no back end reduces.

    A rank that has no gradient adds zeros. With `sparse`, the result is a sparse tensor of the rows that any rank used.
    """
    own = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    mean = world.sum(own.contiguous()).div_(world.size)
    if not sparse:
        weight.grad = own.copy_(mean)  # The copy keeps the gradient's own memory format.
        return

    is_row_used = torch.zeros(len(weight), device=weight.device)
    if weight.grad is not None and weight.grad.is_sparse:
        is_row_used[weight.grad.coalesce().indices()[0]] = 1
    elif weight.grad is not None:
        is_row_used.fill_(1)
    rows = world.sum(is_row_used).nonzero().flatten()
    weight.grad = torch.sparse_coo_tensor(rows.unsqueeze(0), mean[rows], weight.shape, check_invariants=False)


def _foreach_groups(gradients: Iterable[Tensor]) -> list[list[Tensor]]:
    """Returns the gradients' local, dense values, grouped by device and dtype so that one kernel takes a group."""
    groups = defaultdict(list)
    for gradient in gradients:
        values = private.sparse_values(gradient) if gradient.is_sparse else gradient
        if hasattr(values, "to_local"):
            values = values.to_local()
        if values.numel():
            groups[values.device, values.dtype].append(values)
    return list(groups.values())
