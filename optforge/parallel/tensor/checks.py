"""The refusals and the warning of tensor parallelism that need no forward pass.

Whether a plan gives the model's own outputs is found by running it, in parallel/model_parallel/parity.py.
"""

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.mesh import Mesh
from optforge.parallel.tensor.shard_spec import ShardSpec, shard_spec_of


def check_no_sparse_gradients(model: nn.Module) -> None:
    """Refuses a model that has an embedding with `sparse=True`."""
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True:
            raise RecipeError(f"{name} has sparse gradients, which tensor_parallel cannot sum. Use sparse=False.")


def check_divisible(sizes: Mapping[str, int], ranks: int) -> None:
    """Refuses a number of tensor ranks that does not divide all of `sizes`, and lists the numbers that do.

    Args:
        sizes: Each size by the words for what it counts, as in {"key value heads": 8}.
        ranks: The number of tensor ranks.
    """
    indivisible = [what for what, size in sizes.items() if size % ranks]
    if not indivisible:
        return
    # A number of heads tells the user more than the layer's width that follows from it.
    shown = next((what for what in indivisible if "heads" in what), indivisible[0])
    common_divisor = math.gcd(*sizes.values())
    valid = ", ".join(str(count) for count in range(1, common_divisor + 1) if common_divisor % count == 0)
    raise RecipeError(f"tensor_parallel={ranks} does not divide the {sizes[shown]} {shown}. Use one of: {valid}.")


def check_sharded_weights(model: nn.Module, specs: Mapping[Tensor, ShardSpec], planned: Collection[nn.Module]) -> None:
    """Refuses a sharded weight that is tied to a module outside `planned`, or of which a rank would hold nothing."""
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            spec = specs.get(weight)
            if spec is None:
                continue
            if module not in planned:
                raise RecipeError(f"{name} shares a weight that tensor_plan cuts. Add it to the plan too.")
            last_rank_start = math.ceil(spec.size / spec.ranks) * (spec.ranks - 1)
            if last_rank_start >= spec.size:
                raise RecipeError(f"{name} is too small for {spec.ranks} tensor ranks. Leave it out of tensor_plan.")


def refuse_sharded_state_dict(
    sharded_names: Collection[str], model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    """A state dict post-hook that keeps `model.state_dict()` from passing one rank's shards off as the full weights.

    optforge's own checkpoints ask with `keep_vars=True`, and so get the parameters together with their shard specs.
    """
    for name in sharded_names:
        keeps_its_spec = isinstance(state.get(prefix + name), nn.Parameter)
        if not keeps_its_spec and shard_spec_of(model.get_parameter(name)):
            raise RecipeError(f"Under tensor_parallel this rank holds a part of {name}. Use run.state_dict().")


def warn_across_machines(mesh: Mesh) -> None:
    """Warns on the first rank if a group of tensor ranks does not fit inside one machine."""
    world = mesh.all_ranks
    size = mesh.layout.tensor
    has_several_machines = world.local_size < world.size
    if world.rank == 0 and has_several_machines and world.local_size % size:
        warnings.warn(
            f"tensor_parallel={size} spans machines of {world.local_size} rank(s), and its ranks talk in every layer. "
            f"Use a tensor_parallel that divides {world.local_size}, and sharding or pipeline across machines.",
            stacklevel=2,
        )
