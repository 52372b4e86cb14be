"""Merges the running statistics of BatchNorm over ranks that have each normalized their own samples.

That is the case under `allow_resplit`. The result is that of one process which had run rank 0's micro-batches, then
rank 1's, and so on. With momentum m, one micro-batch turns a statistic x into k * x + m * new, where k = 1 - m. So a
rank that ran n micro-batches from `start` has added `end - k**n * start`, and each micro-batch of a later rank
multiplies that by k again. For two ranks with one micro-batch each:

    merged = k**2 * start + k * (end_0 - k * start) + (end_1 - k * start)

Each rank computes its own term and an equal part of the first, and one all-reduce adds them up.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.runtime.world import World


class RunningStatistics(NamedTuple):
    """A reading of several BatchNorm layers, in fp64.

    Attributes:
        values: The running mean and then the running variance of each layer, joined into one vector.
        batches: The number of micro-batches that each layer has tracked.
    """

    values: Tensor
    batches: Tensor


def read_running_statistics(norms: list[Any]) -> RunningStatistics:
    """Returns a copy of the layers' running statistics."""
    values = torch.cat([part for norm in norms for part in (norm.running_mean, norm.running_var)])
    batches = torch.stack([norm.num_batches_tracked for norm in norms])
    return RunningStatistics(values.double(), batches.double())


def merge_running_statistics(norms: list[Any], start: RunningStatistics, world: World) -> None:
    """Sets the layers' running statistics to the merged ones. `start` is the reading from before the micro-batches."""
    end = read_running_statistics(norms)
    batches_by_rank = start.batches.new_zeros(world.size, len(norms))
    batches_by_rank[world.rank] = end.batches - start.batches
    world.sum(batches_by_rank)
    total_batches = start.batches + batches_by_rank.sum(0)

    # This rank's term is end_weight * end + start_weight * start.
    sizes = [2 * norm.num_features for norm in norms]
    end_weights = []
    start_weights = []
    for index, norm in enumerate(norms):
        if norm.momentum is None:  # It keeps a cumulative average, in which each micro-batch counts equally.
            share_of_start = start.batches[index] / total_batches[index]
            end_weight = (end.batches[index] / total_batches[index]).nan_to_num(0.0)
            start_within_end = share_of_start.nan_to_num(0.0)
            start_in_result = share_of_start.nan_to_num(1.0)
        else:
            kept = 1 - norm.momentum
            batches = batches_by_rank[:, index]
            on_later_ranks = batches[world.rank + 1 :].sum()
            end_weight = kept**on_later_ranks
            start_within_end = kept ** (on_later_ranks + batches[world.rank])
            start_in_result = kept ** batches.sum()
        start_weight = start_in_result / world.size - start_within_end
        end_weights.append(end_weight.expand(sizes[index]))
        start_weights.append(start_weight.expand(sizes[index]))
    merged = world.sum(torch.cat(end_weights) * end.values + torch.cat(start_weights) * start.values)

    for norm, values, batches_tracked in zip(norms, merged.split(sizes), total_batches, strict=True):
        mean, variance = values.chunk(2)
        norm.running_mean.data.copy_(mean)
        norm.running_var.data.copy_(variance)
        norm.num_batches_tracked.data.copy_(batches_tracked)
