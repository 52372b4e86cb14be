"""Gradient arithmetic that all back ends share."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from optforge.runtime import private
from optforge.runtime.trees import joined, split_like
from optforge.runtime.world import World


def norm_of(gradients: Iterable[Tensor], device: torch.device) -> Tensor:
    parts = [
        torch.stack(private.norms(group)).to(device, torch.float32)
        for group in _grouped(gradient.coalesce() if gradient.is_sparse else gradient for gradient in gradients)
    ]
    return torch.linalg.vector_norm(torch.cat(parts)) if parts else torch.zeros((), device=device)


def scale_gradients(gradients: Iterable[Tensor], factor: Tensor) -> None:
    for group in _grouped(gradients):
        private.scale_(group, factor.to(group[0].device))


def average_gradient(weight: Tensor, world: World, sparse: bool) -> None:
    """For a parameter that every rank holds whole and that no back end reduces."""
    local = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    mean = world.sum(local.contiguous()).div_(world.size)
    if not sparse:
        weight.grad = local.copy_(mean)
        return
    hits = torch.zeros(len(weight), device=weight.device)
    if weight.grad is not None:
        hits[weight.grad.coalesce().indices()[0] if weight.grad.is_sparse else ...] = 1
    rows = world.sum(hits).nonzero().T
    weight.grad = torch.sparse_coo_tensor(rows, mean[rows[0]], weight.shape, check_invariants=False)


def sum_gradients(gradients: Iterable[Tensor], world: World) -> None:
    """In place, with one collective for each dtype."""
    for group in _grouped(gradients):
        private.copy_each_(group, split_like(world.sum(joined(group).to(world.device)), group))


def _grouped(gradients: Iterable[Tensor]) -> list[list[Tensor]]:
    """The local, dense values, in groups that one kernel can take."""
    groups = defaultdict(list)
    for gradient in gradients:
        values = private.sparse_values(gradient) if gradient.is_sparse else gradient
        values = values.to_local() if hasattr(values, "to_local") else values
        if values.numel():
            groups[values.device, values.dtype].append(values)
    return list(groups.values())
