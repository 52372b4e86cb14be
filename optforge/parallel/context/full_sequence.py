"""The fallback of context parallelism, for an attention module that has to see every position.

Ulysses attention assumes that the code around the attention call is right on a chunk of the sequence. That fails if
the module numbers the positions itself, say with `torch.arange(x.shape[1])` for its rotary embedding: every rank would
count from zero. The parity check then lists the module in `SequenceLayout.full_sequence_modules`, and these hooks give
it the full sequence. For a batch B, S positions, a width H and C context ranks:

    all-gather before the module     (B, S/C, H) -> (B, S, H)
    the module                       Its projections run in full on every rank. Attention is still sharded by heads.
    slice after the module           (B, S, H) -> (B, S/C, H)

This is right for any such module, and saves less memory, so the user gets a warning.
"""

import functools
from typing import Any

from torch import Tensor, nn

from optforge.parallel.sequence.hidden_states import Arguments, map_hidden_input, map_hidden_output
from optforge.parallel.sequence.split import SequenceSplit
from optforge.runtime.collectives import Ranks, padded
from optforge.runtime.scattered import SequenceShard
from optforge.techniques.patches import Patches


def attach_full_sequence_hooks(split: SequenceSplit, hooks: Patches) -> None:
    """Hooks each child of a block that may be an attention module, until `hooks` is closed.

    The layout may be chosen only at the first batch, so each hook looks up at every call whether it has anything to do.
    """
    if split.context.size == 1:
        return
    for block in split.blocks:
        for name, child in block.named_children():
            if not list(child.children()):
                continue  # Attention has projections inside it.
            gather = functools.partial(_gather_input, split, name)
            keep_local = functools.partial(_keep_local_output, split, name)
            hooks.enter_context(child.register_forward_pre_hook(gather, with_kwargs=True))
            hooks.enter_context(child.register_forward_hook(keep_local))


def _gather_input(
    split: SequenceSplit, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    padding = split.padding
    if padding is None or name not in split.layout.full_sequence_modules:
        return None

    def gather(local: Tensor) -> Tensor:
        return SequenceShard(local, padding, tensor=Ranks(), context=split.context).gather()

    return map_hidden_input(gather, args, kwargs)


def _keep_local_output(split: SequenceSplit, name: str, module: nn.Module, args: Any, output: Any) -> Any:
    padding = split.padding
    if padding is None or name not in split.layout.full_sequence_modules:
        return None

    def keep_local(full: Tensor) -> Tensor:
        return split.context.local_chunk(padded(full, 1, padding), 1)

    return map_hidden_output(keep_local, output)
