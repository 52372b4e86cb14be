"""The sharding policy: every decision about how weights and gradients are spread over the data-parallel ranks.

The real back ends carry these decisions out, and the simulated ranks in estimate/ranks/ count what they cost. Both
read them here, so an estimate cannot drift from a run.

A unit is a set of weights that are gathered together, and whose gradients are reduced together. Each block of the
model is one. The root unit has the rest, such as the embeddings and the head. For example, `sharding=full
precision=bf16` on four ranks and a GPT of 12 blocks gives:

    13 units, each in 4 shards of fp32
    gather_dtype = bfloat16, reduce_dtype = float32
    a block is resharded after its forward pass, while the root stays gathered until the backward pass ends
    every micro-batch reduces its gradients, since no rank has room for the full ones
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

import torch
from torch import nn

from optforge.parallel.towers import outside_towers
from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe
from optforge.runtime import private

ROOT_UNIT = ""

_TORCH_DDP_BUCKET_BYTES = 25 * 2**20
_SMALLEST_ZERO_BUCKET = 4096  # elements
_LARGEST_ZERO_BUCKET = 50_000_000
_ZERO_BUCKETS_A_MODEL = 8
_ZERO_BUCKET_ALIGNMENT = 4

_Weight = TypeVar("_Weight")  # a parameter in a run, and its name in an estimate


class BackendKind(Enum):
    """What spreads the weights and the gradients. Each kind has a real back end and a simulated rank."""

    SINGLE = auto()
    DDP = auto()
    FSDP = auto()
    ZERO = auto()
    PIPELINE = auto()


def backend_kind(recipe: Recipe) -> BackendKind:
    """Returns the kind of back end that runs the recipe. A pipeline uses DDP or FSDP2 inside each of its stages."""
    if recipe.pipeline.is_on:
        return BackendKind.PIPELINE
    if recipe.sharding.zero_stage:
        return BackendKind.ZERO
    if recipe.sharding.uses_fsdp:
        return BackendKind.FSDP
    if recipe.uses_ddp:
        return BackendKind.DDP
    return BackendKind.SINGLE


@dataclass(frozen=True)
class ShardingPolicy:
    """The decisions for one recipe on one layout of ranks. Make it with `of`."""

    # The ranks over which each weight's optimizer state is split, and the number of copies of each such shard.
    shards: int
    replicas: int
    # The ZeRO stage, or 0 without DeepSpeed.
    zero_stage: int
    # Whether each block is a unit of its own. Otherwise the root unit is the whole model.
    shards_by_block: bool
    # Whether the weights are sharded too, so that each unit has to be gathered before it runs.
    gathers_weights: bool
    # Whether a block's full weights are freed after its forward pass, and gathered again for its backward pass.
    reshards_after_forward: bool
    # Whether the shards and the optimizer's state lie in the host's memory.
    offloads: bool
    # The dtypes in which weights are gathered and gradients are reduced. None is the dtype of the shards.
    gather_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    # Whether the gradients of an update's earlier micro-batches wait on their rank. If a block is resharded after its
    # forward pass, its reduce-scatter cannot wait, and this holds back only the all-reduce between the replicas.
    reduces_once: bool
    # Whether DDP reduces all gradients as one bucket.
    has_one_ddp_bucket: bool

    @classmethod
    def of(cls, recipe: Recipe, layout: Layout) -> "ShardingPolicy":
        """Decides the policy."""
        sharding = recipe.sharding
        # The context-parallel ranks are among the shards, since they hold the same weights.
        shards = 1 if sharding.keeps_full_weights else layout.shard * layout.context
        # zero_bubble comes back for the weights' gradients, which are lost if the weights were freed in between.
        puts_off_weight_gradients = recipe.pipeline.splits_backward
        return cls(
            shards=shards,
            replicas=layout.weight_ranks // shards,
            zero_stage=sharding.zero_stage,
            shards_by_block=sharding.by_block,
            gathers_weights=sharding.gathers_weights,
            reshards_after_forward=sharding.frees_after_forward and not puts_off_weight_gradients,
            offloads=sharding.offloads,
            gather_dtype=getattr(torch, recipe.precision.compute_dtype) if recipe.gathers_in_half else None,
            reduce_dtype=_reduce_dtype(recipe),
            reduces_once=_reduces_once(recipe, layout),
            # PowerSGD chains collectives from callbacks, which several buckets could start in different orders.
            has_one_ddp_bucket=sharding.is_low_rank,
        )

    @property
    def ddp_bucket_bytes(self) -> float:
        """The bytes of gradients that DDP collects before it starts an all-reduce."""
        return float("inf") if self.has_one_ddp_bucket else _TORCH_DDP_BUCKET_BYTES

    def units(self, weights: Iterable[_Weight], blocks: Mapping[str, Iterable[_Weight]]) -> dict[str, list[_Weight]]:
        """Divides the weights into units, by the name of their block. The first entry is `ROOT_UNIT`.

        Args:
            weights: All weights that the back end manages.
            blocks: The weights of each block that `blocks_that_can_be_units` has returned.
        """
        remaining = dict.fromkeys(weights)
        block_units = {}
        if self.shards_by_block:
            for block, block_weights in blocks.items():
                own = [weight for weight in block_weights if weight in remaining]
                for weight in own:
                    del remaining[weight]
                if own:
                    block_units[block] = own
        return {ROOT_UNIT: list(remaining), **block_units}

    def reshards_unit_after_forward(self, unit: str) -> bool:
        """Whether the unit is freed after its forward pass. The root never is, as the backward pass starts in it."""
        return self.reshards_after_forward and unit != ROOT_UNIT


def blocks_that_can_be_units(model: nn.Module, blocks: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Returns, by name, the blocks whose weights are needed only while the block's own forward method runs.

    The blocks of a vision tower are left out, since some ranks may not run them; see towers.py.
    """
    paths_to_weight = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    paths_to_module = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    names = {module: name for name, module in model.named_modules()}

    found = {}
    for block in outside_towers(model, blocks):
        paths_inside = Counter(weight for _, weight in block.named_parameters(remove_duplicate=False))
        is_tied_to_outside = any(
            paths_to_weight[weight] != count * paths_to_module[block] for weight, count in paths_inside.items()
        )
        # A hook such as weight_norm's would run before the block's own weights are gathered.
        has_direct_weights = bool(list(block.parameters(recurse=False)))
        may_read_weights_in_hook = has_direct_weights and private.has_forward_hooks(block)
        if not is_tied_to_outside and not may_read_weights_in_hook:
            found[names[block]] = block
    return found


def recasts_weights_in_backward(recipe: Recipe) -> bool:
    """Whether autograd saves a gathered weight in place of autocast's half copy, as data/saved_weights.py explains.

    It matters only if fp32 weights are gathered and then freed. A compiled block decides for itself what it saves.
    """
    if recipe.compile_mode.is_on or recipe.pipeline.is_on:
        return False
    gathers_fp32 = recipe.precision.is_mixed and not recipe.gathers_in_half
    return gathers_fp32 and recipe.sharding.frees_after_forward


def zero_bucket_elements(trained_elements: int) -> int:
    """Returns the size of ZeRO's reduce bucket, an eighth of the model. DeepSpeed's default is 2 GB for any model."""
    elements = max(trained_elements // _ZERO_BUCKETS_A_MODEL, _SMALLEST_ZERO_BUCKET)
    elements = min(elements, _LARGEST_ZERO_BUCKET)
    return elements - elements % _ZERO_BUCKET_ALIGNMENT


def zero3_prefetch_elements(unit_elements: Iterable[int]) -> int:
    """Returns how many elements ZeRO-3 gathers ahead of their use. That is about one unit, as under FSDP2."""
    return min(max(unit_elements), _LARGEST_ZERO_BUCKET)


def _reduce_dtype(recipe: Recipe) -> torch.dtype | None:
    if recipe.sharding.reduces_in_bf16:
        return torch.bfloat16
    if recipe.gathers_in_half:
        return torch.float32  # The gradients of half copies are widened before they are added up.
    return None


def _reduces_once(recipe: Recipe, layout: Layout) -> bool:
    sharding = recipe.sharding
    kind = backend_kind(recipe)
    if kind is BackendKind.ZERO:
        return sharding.zero_stage == 1  # The later stages have no room for the full gradients.
    if kind is not BackendKind.FSDP:
        return True
    if sharding.reduces_in_bf16:
        return False  # FSDP2 keeps the waiting sums in the dtype of the reduction, and bf16 would lose small terms.
    has_collective_to_save = not sharding.frees_after_forward or layout.replicate > 1
    return has_collective_to_save and layout.weight_ranks > 1
