"""Tells which of a model's blocks do the same thing, so that a parity check may run one for all of them.

Equal classes and weight shapes are not enough. In Qwen2 the later blocks may have a sliding window, and in SmolLM3
every fourth has no rotary embedding. A model keeps such a setting in one of two places, and both count here:

- in an attribute of a module inside the block, such as `self_attn.sliding_window`;
- in a list of its config that has an entry for each block, such as `layer_types`.

A number that is different in every block, such as `layer_idx`, gives the block's depth and does not make a new kind.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn

_PLAIN_TYPES = (bool, int, float, str, type(None))
_FEWEST_BLOCKS_TO_SHOW_DEPTH = 3  # Two blocks with a window each could not be told from two that count their depth.

_Settings = dict[tuple[str, str], Any]  # The key is the name of a module or "config", and the name of the setting.


def block_kinds(blocks: Sequence[nn.Module], config: Any = None) -> list[Hashable]:
    """Returns a value for each block. Two are equal if their blocks differ only in their depth and their weights."""
    settings = [_attributes(block) for block in blocks]
    for name, entries in getattr(config, "__dict__", {}).items():
        if isinstance(entries, list | tuple) and len(entries) == len(blocks):
            for of_block, entry in zip(settings, entries, strict=True):
                of_block["config", name] = entry if isinstance(entry, _PLAIN_TYPES) else repr(entry)

    depths = _keys_of_depths(settings)
    kinds: list[Hashable] = []
    for block, of_block in zip(blocks, settings, strict=True):
        classes: tuple[object, ...] = tuple(type(module) for module in block.modules())
        shapes = tuple(weight.shape for weight in block.parameters())
        values = frozenset(item for item in of_block.items() if item[0] not in depths)
        kinds.append((classes, shapes, values))
    return kinds


def _attributes(block: nn.Module) -> _Settings:
    found = {}
    for module_name, module in block.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, _PLAIN_TYPES):
                found[module_name, name] = value
    return found


def _keys_of_depths(settings: list[_Settings]) -> set[tuple[str, str]]:
    values_by_key = defaultdict(list)
    for of_block in settings:
        for key, value in of_block.items():
            values_by_key[key].append(value)

    keys = set()
    for key, values in values_by_key.items():
        all_differ = len(set(values)) == len(values) >= _FEWEST_BLOCKS_TO_SHOW_DEPTH
        if all_differ and all(isinstance(value, int | float) for value in values):
            keys.add(key)
    return keys
