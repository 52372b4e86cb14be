"""Watches a copy of the model during the parity check, for what a comparison of outputs cannot tell.

`PlainPassObserver` watches the unsharded pass, to learn which layouts are worth trying. `PositionCounting` watches a
sharded pass, for a fault that a short sequence would hide.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from optforge.parallel.context.ulysses import UlyssesAttention
from optforge.parallel.sequence.hidden_states import shared_between_blocks
from optforge.parallel.sequence.split import ArgumentSlot, SequenceSplit
from optforge.runtime.trees import tensors_in
from optforge.techniques.patches import Patches


class PlainPassObserver:
    """Records how the blocks use the sequence, in one forward pass on full sequences.

    Attributes:
        length: The number of positions that the blocks were given.
        position_dims: The blocks' arguments that have an entry for each position, as `SequenceLayout` takes them.
        attention_calls: How many attention calls Ulysses attention could intercept.
        attention_modules: The names of the blocks' children that made those calls.
    """

    def __init__(self) -> None:
        self.length = 0
        self.position_dims: dict[ArgumentSlot, int] = {}
        self.attention_calls = 0
        self.attention_modules: set[str] = set()
        self._calls_before_child = 0

    @contextmanager
    def watching(self, blocks: list[nn.Module], ulysses: UlyssesAttention) -> Iterator[None]:
        """Records the forward pass that runs in the body of the `with` statement."""
        with Patches() as hooks:
            hooks.set_attribute(ulysses, "on_call", self._on_attention_call)
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._before_block, with_kwargs=True))
                for name, child in block.named_children():
                    hooks.enter_context(child.register_forward_pre_hook(self._before_child))
                    hooks.enter_context(child.register_forward_hook(functools.partial(self._after_child, name)))
            yield

    def _on_attention_call(self) -> None:
        self.attention_calls += 1

    def _before_child(self, child: nn.Module, args: Any) -> None:
        self._calls_before_child = self.attention_calls

    def _after_child(self, name: str, child: nn.Module, args: Any, output: Any) -> None:
        if self.attention_calls > self._calls_before_child:
            self.attention_modules.add(name)

    def _before_block(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Recognises an argument that runs along the sequence by having exactly one dimension of its length."""
        hidden = next(iter(tensors_in((args, kwargs))), None)
        if hidden is None or hidden.ndim != 3:
            return
        self.length = hidden.shape[1]

        arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        shared = shared_between_blocks(args, kwargs)  # An earlier block has filled these from its own shard.
        for argument, value in arguments:
            # What only the attention function reads stays full, since that function sees all positions. A block that
            # is given its rotary tables uses position_ids only to tell attention where packed records begin.
            is_mask = "mask" in str(argument)
            marks_records = argument == "position_ids" and "position_embeddings" in kwargs
            if is_mask or marks_records or argument in shared:
                continue
            for number, tensor in enumerate(tensors_in(value)):
                dims = [dim for dim, size in enumerate(tensor.shape) if size == self.length]
                if len(dims) == 1 and tensor is not hidden and tensor.dtype != torch.bool:
                    self.position_dims[ArgumentSlot(argument, number)] = dims[0]


class PositionCounting(TorchFunctionMode):
    """Detects a block that calls `torch.arange` over its local positions under context parallelism.

    Every rank would then count from zero. That may change the outputs only in a long sequence, as with Llama 4's
    attention temperature, which rises in steps of thousands of positions.

    Args:
        split: The sharding of the pass that is watched.
        length: The number of positions in the full sequence.
        batch: The number of rows. A range that is no longer than this may count those instead.
    """

    def __init__(self, split: SequenceSplit, length: int, batch: int) -> None:
        super().__init__()
        self.split = split
        self.length = length
        self.batch = batch
        self.was_found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and self._is_local_length(len(result)):
            self.was_found = True
        return result

    def _is_local_length(self, count: int) -> bool:
        split = self.split
        if split.padding is None or split.context.size == 1 or split.layout.full_sequence_modules:
            return False
        return count * split.context.size == self.length + split.padding and count > self.batch
