"""The fallback of context parallelism, for a module that has to see every position.

Ulysses attention assumes that the code around the attention call is right on a chunk of the sequence. That fails if
the module numbers the positions itself, say with `torch.arange(x.shape[1])` for its rotary embedding: every rank would
count from zero. The parity check then lists the module in `SequenceLayout.full_sequence_modules`, and these hooks give
it the full sequence. For a batch B, S positions, a width H and C context ranks:

    all-gather before the module     (B, S/C, H) -> (B, S, H)
    the module                       Its projections run in full on every rank. Attention is still sharded by heads.
    slice after the module           (B, S, H) -> (B, S/C, H)

A hybrid model has *mixers* beside its attention: linear attention, state spaces or short convolutions. Each carries a
state along the sequence, so under `SequenceLayout.gathers_for_mixers` it gets the same two hooks, and every rank runs
all of it. The attention, the MLPs and the experts still run on chunks.

Both are right for any such module, and save less memory, so the user gets a warning.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from optforge.parallel.sequence.hidden_states import Arguments, map_hidden_input, map_hidden_output
from optforge.parallel.sequence.split import SequenceLayout, SequenceSplit
from optforge.runtime.collectives import Ranks, padded
from optforge.runtime.scattered import SequenceShard
from optforge.techniques.patches import Patches


def mixers_in(blocks: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """Returns the children of the blocks that have a convolution along the sequence inside them, with their names.

    Nearly every state space and linear attention begins with one. The parity check refuses a model with another kind.
    """
    mixers = {}
    for block in blocks:
        for name, child in block.named_children():
            if any(isinstance(inner, nn.Conv1d) for inner in child.modules() if inner is not child):
                mixers[child] = name
    return mixers


def attach_full_sequence_hooks(split: SequenceSplit, hooks: Patches) -> None:
    """Hooks each child of a block that may be an attention module or a mixer, until `hooks` is closed.

    The layout may be chosen only at the first batch, so each hook looks up at every call whether it has anything to do.
    """
    if split.context.size == 1:
        return
    mixers = mixers_in(split.blocks)
    for block in split.blocks:
        for name, child in block.named_children():
            if not list(child.children()):
                continue  # Attention has projections inside it.
            gather = functools.partial(_gather_input, split, name, child in mixers)
            keep_local = functools.partial(_keep_local_output, split, name, child in mixers)
            hooks.enter_context(child.register_forward_pre_hook(gather, with_kwargs=True))
            hooks.enter_context(child.register_forward_hook(keep_local))


def _needs_full_sequence(layout: SequenceLayout, name: str, is_mixer: bool) -> bool:
    return name in layout.full_sequence_modules or (is_mixer and layout.gathers_for_mixers)


def _gather_input(
    split: SequenceSplit, name: str, is_mixer: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    padding = split.padding
    if padding is None or not _needs_full_sequence(split.layout, name, is_mixer):
        return None

    def gather(local: Tensor) -> Tensor:
        return SequenceShard(local, padding, tensor=Ranks(), context=split.context).gather()

    return map_hidden_input(gather, args, kwargs)


def _keep_local_output(
    split: SequenceSplit, name: str, is_mixer: bool, module: nn.Module, args: Any, output: Any
) -> Any:
    padding = split.padding
    if padding is None or not _needs_full_sequence(split.layout, name, is_mixer):
        return None

    def keep_local(full: Tensor) -> Tensor:
        return split.context.local_chunk(padded(full, 1, padding), 1)

    return map_hidden_output(keep_local, output)
