"""The norms of an optimizer's state, which a verification compares in place of the state itself.

Adam's update is the same for a gradient and for twice that gradient, so the weights do not show a gradient of the
wrong scale. Its state does. Only norms are compared, because each rank can add its shard's squares to those without
the state being gathered. They come as {"h.0.ln_1.weight": {"exp_avg": 0.02, "exp_avg_sq": 0.01}, ...}.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.joint import members_of
from optforge.parallel.full_tensors import shard_of
from optforge.parallel.optimizers import parameters_of
from optforge.runtime.trees import local
from optforge.training.managed_run import ManagedRun

# An update uses the square root of these entries, so they are compared by the root of their norm.
_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")

StateNorms = dict[str, dict[str, float]]
_Entry = tuple[str, str]  # The name of a parameter, and a key of its state.


def norm_of(tensor: Tensor) -> float:
    """Returns the 2-norm, taken in chunks: one long fp32 sum loses digits, and a float64 copy is slow."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    chunks = tensor.flatten().split(2**16)
    return math.hypot(*(chunk.to(dtype).norm().item() for chunk in chunks))


def optimized_names(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[str | None]:
    """Returns the name of each of the optimizer's parameters in order, or None for one outside the model."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    return [names.get(weight) for weight in parameters_of(optimizer)]


def plain_state_norms(optimizer: torch.optim.Optimizer, names: list[str | None]) -> StateNorms:
    """Returns the norms of an optimizer in one process. `names` are its `optimized_names`."""
    return _norms_from(_local_squares(optimizer, names))


def sharded_state_norms(run: ManagedRun, names: list[str | None]) -> StateNorms:
    """Returns the norms of a run's optimizer over all ranks, each of which has to call it."""
    backend = run.backend
    weights = parameters_of(backend.optimizer)
    # A shard's boxes say which part of the full parameter it is.
    boxes = {name: shard_of(backend, weight).boxes for name, weight in zip(names, weights, strict=True)}
    own_squares = {}
    for (name, key), square in _local_squares(backend.optimizer, names).items():
        own_squares[name, key, boxes[name]] = square

    # A shard that several ranks hold counts once.
    by_shard: dict[tuple[str, str, object], float] = {}
    for squares in backend.mesh.all_ranks.gather(own_squares):
        for shard, square in squares.items():
            by_shard[shard] = max(square, by_shard.get(shard, 0.0))
    totals: dict[_Entry, float] = defaultdict(float)
    for (name, key, _), square in by_shard.items():
        totals[name, key] += square
    return _norms_from(totals)


def _local_squares(optimizer: torch.optim.Optimizer, names: list[str | None]) -> dict[_Entry, float]:
    """Returns the squared norm of this rank's part of each entry of the state that has its parameter's shape."""
    weights = []
    for member in members_of(optimizer):
        for group in member.param_groups:
            weights += [(member, group, weight) for weight in group["params"]]

    squares = {}
    for name, (member, group, weight) in zip(names, weights, strict=True):
        # For a scalar parameter, the count of steps would pass for an entry of its shape.
        if not name or weight.ndim == 0:
            continue
        if isinstance(member, AdamW8bit):
            state = member.exact_state(weight, group)
        else:
            state = {
                key: local(value)
                for key, value in optimizer.state.get(weight, {}).items()
                if isinstance(value, Tensor) and value.shape == weight.shape
            }
        for key, value in state.items():
            squares[name, key] = norm_of(value.to_dense()) ** 2
    return squares


def _norms_from(squares: Mapping[_Entry, float]) -> StateNorms:
    norms: StateNorms = {}
    for (name, key), square in squares.items():
        exponent = 0.25 if key in _SECOND_MOMENTS else 0.5
        norms.setdefault(name, {})[key] = square**exponent
    return norms
