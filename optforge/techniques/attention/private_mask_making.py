"""Reads which mask a transformers model asks for, and lets other code answer in the place of the dense mask.

A model calls `create_causal_mask` or one of its kin. That composes a *mask function* of a query's and a key's index,
and hands it to a *maker*, which evaluates it for every pair. Gemma 3's sliding layers ask for this when there is an
image:

    and_masks(or_masks(causal_mask_function, blockwise_overlay(ids)), sliding_window_overlay(1024))

`pattern_of` takes such a closure apart, so a layer's window is known from the very mask that it would get, and not from
a list of config keys. The names here are transformers' internals, and tests/techniques/test_unpad_families.py covers
each.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from optforge.techniques.patches import Patches

_MASKING_UTILS = "transformers.masking_utils"
MASKED_IMPLEMENTATIONS = ("sdpa", "eager")


class Pattern(NamedTuple):
    """A causal mask, and what is added to it. The fields are those of `VarlenMask`, but `groups` is (batch, length)."""

    window: int | None = None
    chunk: int | None = None
    groups: Tensor | None = None
    window_limits_groups: bool = False


class MaskMaking(Protocol):
    """Stands between a model and transformers' two steps of making a mask. Each method gets the original function."""

    def prepare(self, original: Callable[..., Any], config: Any, embeds: Tensor, mask: Any, *args: Any) -> Any:
        """Returns what `original` would, or the result of `as_final` or of `as_unmasked`."""

    def make(self, original: Callable[..., Any], **request: Any) -> Any:
        """Returns the mask. `request` has the `mask_function`, the `config`, and the `attention_mask` of `prepare`."""


@contextmanager
def making_masks(making: MaskMaking) -> Iterator[None]:
    """Sends the masks of every model in the process through `making`."""
    masking_utils = sys.modules.get(_MASKING_UTILS)
    with Patches() as patches:
        if masking_utils is not None:
            prepare = functools.partial(making.prepare, masking_utils._preprocess_mask_arguments)
            patches.set_attribute(masking_utils, "_preprocess_mask_arguments", prepare)
            registry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
            makers = {name: functools.partial(making.make, registry[name]) for name in MASKED_IMPLEMENTATIONS}
            patches.set_attribute(registry, "_local_mapping", registry._local_mapping | makers)
        yield


@contextmanager
def handing_on_to_sparse_attention(source: str, is_handed_on: Callable[[Any], bool]) -> Iterator[None]:
    """Makes the sparse attention layers of one family get the decoder's own mask, if `is_handed_on(mask)`.

    Their mask counts tokens for an indexer, and has no maker. `source` names the family's Python module.
    """
    family = sys.modules.get(source)
    original: Any = getattr(family, "create_compression_mask", None)

    def create_compression_mask(*args: Any, **kwargs: Any) -> Any:
        mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
        return mask if is_handed_on(mask) else original(*args, **kwargs)

    with Patches() as patches:
        if original is not None:
            patches.set_attribute(family, "create_compression_mask", create_compression_mask)
        yield


def as_final(mask: Any) -> tuple[Any, ...]:
    """Returns the result of `prepare` for a mask that the layers get as it is."""
    return True, mask, None, None, None, None, None


def as_unmasked(mask: Any, length: int) -> tuple[Any, ...]:
    """Returns the result of `prepare` that hands `mask` to the maker unread, for `length` tokens and no cache."""
    return False, mask, None, length, length, 0, 0


def pattern_of(mask_function: Callable[..., Any]) -> Pattern | None:
    """Returns what a mask function does within one record, or None if varlen attention cannot do that."""
    name, captured = _taken_apart(mask_function)
    if name == "causal_mask_function":
        return Pattern()
    if name == "remap_positions_for_packed_sequence":
        return pattern_of(captured["mask_function"])
    if name not in ("and_masks", "or_masks"):
        return None

    patterns = {part: pattern_of(part) for part in captured["mask_functions"]}
    base = next((part for part, pattern in patterns.items() if pattern is not None), None)
    if base is None:
        return None
    pattern = patterns.pop(base)
    for overlay in patterns:
        if pattern is not None:
            pattern = _narrowed(pattern, overlay) if name == "and_masks" else _widened(pattern, overlay)
    return pattern


def _narrowed(pattern: Pattern, overlay: Callable[..., Any]) -> Pattern | None:
    name, captured = _taken_apart(overlay)
    if name == "packed_sequence_mask_function":  # Varlen attention keeps the records apart itself.
        return pattern
    if name == "sliding_window_overlay" and pattern.window is None:
        return pattern._replace(window=captured["sliding_window"], window_limits_groups=pattern.groups is not None)
    if name == "chunked_overlay" and pattern.chunk is None and pattern.groups is None:
        return pattern._replace(chunk=captured["chunk_size"])
    return None


def _widened(pattern: Pattern, overlay: Callable[..., Any]) -> Pattern | None:
    name, captured = _taken_apart(overlay)
    if name == "blockwise_overlay" and pattern.chunk is None and pattern.groups is None:
        return pattern._replace(groups=captured["block_sequence_ids"])
    return None


def _taken_apart(function: Callable[..., Any]) -> tuple[str | None, dict[str, Any]]:
    """Returns the name of the function of transformers that made this closure, and the values that it captured."""
    if not inspect.isfunction(function) or function.__module__ != _MASKING_UTILS:
        return None, {}
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, values, strict=True))
