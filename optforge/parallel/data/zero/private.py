"""Every use of a private DeepSpeed API. The tests in tests/parallel run each."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from optforge.parallel.shards import Shard
from optforge.techniques.cpu.heap import return_freed_memory

Span = tuple[int, int, int]


def skip_shared_memory_operator(deepspeed: Any) -> None:
    """Otherwise it spends minutes compiling an operator that gloo does not need."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def drop_gradients(zero: Any, stage: int) -> None:
    """The engine keeps an update's gradients in partitions of its own, and adds to them until it steps."""
    zero.zero_grad()
    if stage < 3:
        zero.micro_step_id = sys.modules[type(zero).__module__].INITIAL_MICRO_STEP_ID
        zero.averaged_gradients.clear()
        zero.all_grad_tensors.clear()
    if stage < 3 and zero.cpu_offload:
        zero.reset_cpu_buffers()
        zero._offload_accumulated_param_ids = set()
        zero._offload_partition_only_param_ids = set()


def stage_3_shard(weight: Any, rank: int) -> Shard:
    """Each rank has an equal slice of the weight, padded at its end."""
    start = rank * weight.partition_numel()
    return Shard.flat(weight.ds_tensor.detach()[: max(0, weight.ds_numel - start)], weight.ds_shape, start)


def partition_layout(zero: Any, stage: int, weights: list[Any], rank: int) -> tuple[Tensor, dict[Tensor, Span]]:
    """This rank's flat partition, and for each weight its first element here, its offset and their count."""
    spans, offset = {}, 0
    if stage == 3:
        for weight in zero.fp16_groups[0]:
            spans[weight] = rank * weight.partition_numel(), offset, len(stage_3_shard(weight, rank).values)
            offset += weight.partition_numel()
        return zero.fp32_partitioned_groups_flat[0], spans
    for weight in weights:
        spans[weight] = 0, 0, 0
        if (mapping := weight._hp_mapping) is not None:
            within, placed = mapping.lp_fragment_address, mapping.hp_fragment_address
            spans[weight] = within.start, placed.start, within.numel
    return zero.single_partition_of_fp32_groups[0], spans


class FlatPartition:
    """Stage 3's partition, filled as the units are sharded. DeepSpeed would make it last, beside all the shards."""

    def __init__(self, trainable: list[Tensor], ranks: int, dtype: torch.dtype, device: torch.device) -> None:
        sizes = [-(-weight.numel() // ranks) for weight in trainable]
        self._offsets = dict(zip(trainable, accumulate(sizes, initial=0), strict=False))
        self._values = torch.empty(sum(sizes), dtype=dtype, device=device)

    def take_shards(self, weights: list[Any]) -> None:
        for weight in weights:
            if weight in self._offsets:
                shard = weight.ds_tensor
                shard.data = self._values.narrow(0, self._offsets[weight], len(shard)).copy_(shard)

    @contextmanager
    def given_to_engine(self, deepspeed: Any) -> Iterator[None]:
        """Around `deepspeed.initialize`. Call `allocate_gradients` before the first backward pass."""
        stage3 = deepspeed.runtime.zero.stage3
        with (
            mock.patch.object(stage3, "defragment", self._as_flat),
            mock.patch.object(
                stage3.DeepSpeedZeroOptimizer_Stage3,
                "_setup_for_real_optimizer",
                lambda zero: zero._create_fp32_partitions(),
            ),
            ExitStack() as patched,
        ):
            for weight in self._offsets:  # the engine gathers each once, and a CPU's heap would keep the holes
                gather = functools.partial(_after_trimming, weight.all_gather)  # type: ignore[attr-defined]
                patched.enter_context(mock.patch.object(weight, "all_gather", gather))
            yield

    def allocate_gradients(self, zero: Any) -> None:
        with mock.patch.object(zero, "_create_fp32_partitions"):
            zero._setup_for_real_optimizer()

    def _as_flat(self, shards: list[Tensor]) -> Tensor:
        assert [shard.storage_offset() for shard in shards] == list(self._offsets.values())
        return self._values


def _after_trimming(gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return_freed_memory()
    return gather(*args, **kwargs)


def gather_in(dtype: torch.dtype, weight: Any) -> None:
    """Stage 3 gathers in the dtype of the shards. Its own autocast would widen what it has gathered again."""
    if weight.requires_grad:
        weight.grad_dtype = weight.ds_tensor.dtype
    weight.all_gather_coalesced = functools.partial(_CastGather, weight.all_gather_coalesced, dtype)


class _CastGather:
    def __init__(self, gather: Callable[..., Any], dtype: torch.dtype, weights: list[Any], **options: Any) -> None:
        self.weights, self.dtype, self.done = weights, dtype, False
        with _shards_seen_as(weights, lambda shard: shard.to(dtype)):
            self.handle = gather(weights, **options)

    def wait(self, **options: Any) -> None:
        if not self.done:  # it is called once for each weight
            self.done = True
            with _shards_seen_as(self.weights, lambda shard: shard.new_empty(0, dtype=self.dtype)):
                self.handle.wait(**options)


@contextmanager
def _shards_seen_as(weights: list[Any], stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    shards = [weight.ds_tensor for weight in weights]
    for weight, shard in zip(weights, shards, strict=True):
        weight.ds_tensor = stand_in(shard)
        vars(weight.ds_tensor).update(vars(shard))
    try:
        yield
    finally:
        for weight, shard in zip(weights, shards, strict=True):
            weight.ds_tensor = shard
