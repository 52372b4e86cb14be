"""Shards the hidden states along the sequence as they enter a block, with no change to the model's code.

Two kinds of parallelism shard the sequence, and both do it here:

- Context parallelism shards it over the context ranks. See parallel/context/ for what attention does about that.
- Megatron's sequence parallelism shards each context rank's chunk again over the tensor ranks, for the norms and the
  residual stream. See parallel/tensor/ for how the linear layers gather it.

With 13 positions, 2 context ranks and 2 tensor ranks, the sequence is padded to 16 and each rank holds 4:

    positions       0..3    4..7    8..11   12 and 3 of padding
    context rank    0       0       1       1
    tensor rank     0       1       0       1

The batch itself is not sharded. Every rank runs the code before the blocks on full sequences, so the model builds its
masks and positions as it always does. Then hooks on each block take over:

    (batch, 13, width)  -> pre-hook ->  block on (batch, 4, width)  -> hook ->  Scattered of (batch, 13, width)

The `Scattered` stand-in has the full shape and no values (runtime/scattered.py). The next block's pre-hook unwraps it,
so nothing is sent between blocks. Norms and dropouts outside the blocks, such as the final norm, work on each position
by itself, and run on the local shard too. Any other code that reads the stand-in gathers it, which is slower and still
right.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.parallel.sequence import dropout_seeds
from optforge.parallel.sequence.hidden_states import Arguments
from optforge.runtime.collectives import Ranks, padded
from optforge.runtime.scattered import SequenceShard, gathered, untouched_shard
from optforge.runtime.trees import map_tensors, tensors_in, with_tensors
from optforge.techniques.patches import Forward, Patches
from optforge.tracing.weightless import lacks_values

_POSITIONWISE_CLASSES = re.compile(r"(Layer|RMS)Norm|^Dropout$")


class ArgumentSlot(NamedTuple):
    """Names one tensor among a block's arguments. The sine in `position_embeddings=(cos, sin)` has the number 1."""

    argument: int | str  # the position or the keyword
    number: int  # among the tensors in that argument


@dataclass(frozen=True)
class SequenceLayout:
    """Says how one model's sequence is sharded. The parity check chooses it, in parallel/model_parallel/parity.py."""

    # Whether the tensor ranks shard the sequence too. The context ranks always do.
    sequence_parallel: bool = False
    # A block's other arguments that have an entry for each position, such as rotary tables, and the dimension of
    # those. They are sharded over the context ranks only, since attention gathers over the tensor ranks.
    position_dims: Mapping[ArgumentSlot, int] = field(default_factory=dict)
    # The children of a block, by name, that have to see every position; see parallel/context/full_sequence.py.
    full_sequence_modules: frozenset[str] = frozenset()
    # Whether the children that mix positions outside of attention see every position too; see the same file.
    gathers_for_mixers: bool = False


class _ShardedCall(NamedTuple):
    """What a module's pre-hook leaves for its forward hook."""

    local_shape: torch.Size  # (batch, local positions)
    padding: int
    outer_padding: int | None  # `SequenceSplit.padding` before the call
    common_seed: int | None  # the dropout seed to go back to; None in a trace


class SequenceSplit:
    """Owns the hooks that shard the sequence, and tells the code inside a block how its input is sharded.

    Args:
        blocks: The model's repeated blocks. The first tensor that each takes is (batch, positions, width).
        tensor: The tensor-parallel ranks.
        context: The context-parallel ranks.
    """

    def __init__(self, blocks: list[nn.Module], tensor: Ranks, context: Ranks) -> None:
        self.blocks = blocks
        self.tensor = tensor
        self.context = context
        self.layout = SequenceLayout()
        self.tensor_seeds = dropout_seeds.TensorParallelSeeds(tensor.rank)

        # This is true inside `running`. A direct call of the model, as by `generate`, gets full sequences.
        self.is_on = False
        # While a block runs on a shard, this is the number of positions appended to the full sequence, which may be 0.
        # At any other time it is None, so `padding is None` is how the hooks ask whether the sequence is full.
        self.padding: int | None = None
        # These two are for sequence/decoder.py: whether a known decoder is running, and the latest block's output.
        self.in_decoder = False
        self.last_shard: SequenceShard | None = None

        self._pass_needs_gradients = False
        self._calls: list[_ShardedCall | None] = []  # a stack, with None for a call that was not sharded

    def __deepcopy__(self, memo: dict[int, Any]) -> "SequenceSplit":
        """Returns this same object, so that the hooks on a copy of the model read the live state."""
        return self

    @property
    def sequence_parallel_ranks(self) -> Ranks:
        """The ranks over which a context rank's chunk is sharded again: the tensor ranks, or this rank alone."""
        return self.tensor if self.layout.sequence_parallel else Ranks()

    @property
    def shard_count(self) -> int:
        """The number of shards of a sequence."""
        return self.sequence_parallel_ranks.size * self.context.size

    @property
    def shard_index(self) -> int:
        """The place of this rank's shard in the sequence."""
        ranks = self.sequence_parallel_ranks
        return self.context.rank * ranks.size + ranks.rank

    def padding_for(self, length: int) -> int:
        """Returns how many positions a sequence of `length` lacks to be split evenly."""
        return -length % self.shard_count

    def attach(self, model: nn.Module, hooks: Patches) -> None:
        """Hooks the blocks, and the norms and dropouts outside them. Closing `hooks` removes the hooks."""
        for block in self.blocks:
            # The pre-hook goes first and the forward hook last, so that every other hook sees the local shard.
            hooks.enter_context(block.register_forward_pre_hook(self._enter_block, with_kwargs=True, prepend=True))
            hooks.enter_context(block.register_forward_hook(self._leave))

        inside_blocks = {module for block in self.blocks for module in block.modules()}
        for module in model.modules():
            if module not in inside_blocks and _POSITIONWISE_CLASSES.search(type(module).__name__):
                hooks.enter_context(module.register_forward_pre_hook(self._enter_positionwise))
                hooks.enter_context(module.register_forward_hook(self._leave))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Switches the sharding on, for a forward or a backward pass."""
        was_on = self.is_on
        padding = self.padding
        needed_gradients = self._pass_needs_gradients
        depth = len(self._calls)

        self.is_on = True
        self._pass_needs_gradients = torch.is_grad_enabled()
        try:
            yield
        finally:
            self.is_on = was_on
            self.padding = padding
            self._pass_needs_gradients = needed_gradients
            self.last_shard = None
            self.tensor_seeds.reset()
            del self._calls[depth:]

    def begin_pass(self) -> None:
        """Clears what an earlier pass left behind within the same `running`.

        A pipeline stage leaves its last block by an exception, which skips the forward hook. It also runs backward
        passes between its forward passes, and those set `padding`.
        """
        self.padding = None
        self.tensor_seeds.reset()
        self._calls.clear()

    def around_block(self, plain_forward: Forward) -> Forward:
        """Wraps a block's `forward`, so that activation checkpointing recomputes it with the same `padding`.

        The recomputation runs in the backward pass, without the block's hooks. It starts after the gradient of the
        block's output has arrived, so a hook on that gradient restores the state in time.
        """

        def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            output = plain_forward(block, *args, **kwargs)
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(functools.partial(self._before_recomputation, self.padding))
            return output

        return forward

    def _before_recomputation(self, padding: int | None, gradient: Tensor) -> None:
        self.padding = padding
        self.tensor_seeds.reset()

    def _enter_block(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Replaces a block's arguments by this rank's positions of them."""
        hidden = next(iter(tensors_in((args, kwargs))), None)
        if not self.is_on or self.shard_count == 1 or hidden is None or hidden.ndim != 3:
            self._calls.append(None)
            return None

        padding = self.padding_for(hidden.shape[1])
        local_args = tuple(self._shard_argument(index, value, hidden, padding) for index, value in enumerate(args))
        local_kwargs = {name: self._shard_argument(name, value, hidden, padding) for name, value in kwargs.items()}
        local_hidden = tensors_in((local_args, local_kwargs))[0]
        self._begin_call(local_hidden, padding)
        return local_args, local_kwargs

    def _shard_argument(self, argument: int | str, value: Any, hidden: Tensor, padding: int) -> Any:
        """Returns one of a block's arguments, with the local shard of each tensor that runs along the sequence."""
        tensors = []
        for number, tensor in enumerate(tensors_in(value)):
            shard = untouched_shard(tensor)
            position_dim = self.layout.position_dims.get(ArgumentSlot(argument, number))
            if shard is not None:  # An earlier block has returned it.
                tensors.append(shard.local)
            elif tensor is hidden:
                context_chunk = self.context.local_chunk(padded(gathered(tensor), 1, padding), 1)
                local = self.sequence_parallel_ranks.local_chunk(context_chunk, 1)
                tensors.append(local.clone())  # A view would keep the full tensor alive.
            elif position_dim is not None:
                tensors.append(self.context.local_chunk(padded(tensor, position_dim, padding), position_dim))
            else:
                tensors.append(gathered(tensor))
        return with_tensors(value, tensors)

    def _enter_positionwise(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        """Gives a norm or a dropout outside the blocks the local shard, if it is called on a stand-in."""
        shard = untouched_shard(args[0]) if len(args) == 1 else None
        if shard is None:
            self._calls.append(None)
            return None
        self._begin_call(shard.local, shard.padding)
        return (shard.local,)

    def _begin_call(self, local: Tensor, padding: int) -> None:
        """Records that a module starts to run on a shard, and gives that shard a dropout seed of its own."""
        common_seed = None if lacks_values(local) else dropout_seeds.next_seed()
        self._calls.append(_ShardedCall(local.shape[:2], padding, self.padding, common_seed))
        self.padding = padding
        if common_seed is not None:
            dropout_seeds.reseed(common_seed + 1 + self.shard_index, local.device)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Replaces each sharded tensor in a module's output by a stand-in of the full shape."""
        call = self._calls.pop()
        if call is None:
            return None
        self.padding = call.outer_padding
        if call.common_seed is not None:
            dropout_seeds.reseed(call.common_seed, tensors_in(output)[0].device)

        # torch's reentrant checkpoint runs the module under no_grad, inside a custom autograd function. No gradient
        # comes through a stand-in that such a function returns.
        in_reentrant_checkpoint = self._pass_needs_gradients and not torch.is_grad_enabled()

        def with_full_shape(local: Tensor) -> Tensor:
            if local.ndim != 3 or local.shape[:2] != call.local_shape:
                return local
            shard = SequenceShard(local, call.padding, self.sequence_parallel_ranks, self.context)
            self.last_shard = shard
            return shard.gather() if in_reentrant_checkpoint else shard.stand_in()

        return map_tensors(with_full_shape, output)
