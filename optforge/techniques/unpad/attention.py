"""Runs varlen attention in a transformers model, wherever its attention function is given a varlen mask.

Each attention module looks its function up at every call: "sdpa", or the eager function of its own family. Both are
wrapped here. The eager ones differ in a softcap (Gemma 2) and in sinks (gpt-oss), which the module passes by keyword
for FlashAttention's sake. parity.py checks that the family's function does no more than that.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.kernels.varlen_attention import VarlenMask, is_varlen_mask, varlen_attention
from optforge.techniques.unpad.varlen_masks import UnsupportedAttentionError

AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]

# Neither "sdpa" nor an eager function reads these. Any other tensor, such as a bias, would be lost.
_UNREAD_TENSORS = ("position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


class AttentionCall(NamedTuple):
    """One call of an attention function with a varlen mask, as a parity check sees it."""

    function: AttentionFunction
    module: nn.Module
    operands: tuple[Tensor, Tensor, Tensor]
    mask: Tensor | VarlenMask
    options: dict[str, Any]


_is_in_place = False
_watchers: list[Callable[[AttentionCall], None]] = []


@contextmanager
def varlen_in_transformers() -> Iterator[None]:
    """Wraps the functions that transformers' attention interface hands out, in the whole process. It may be nested."""
    global _is_in_place
    if _is_in_place:
        yield
        return
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    previous = vars(functions).get("get_interface")
    functions.get_interface = _get_interface
    _is_in_place = True
    try:
        yield
    finally:
        _is_in_place = False
        del functions.get_interface
        if previous is not None:
            functions.get_interface = previous


@contextmanager
def watching_attention(watcher: Callable[[AttentionCall], None]) -> Iterator[None]:
    """Shows `watcher` each call of varlen attention before it runs."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def attend_by_record(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | VarlenMask, options: dict[str, Any]
) -> Tensor:
    """Calls varlen attention with the keyword arguments of one of transformers' attention functions."""
    dropout = options.get("dropout", 0.0)
    scale = options.get("scaling")
    return varlen_attention(query, key, value, mask, dropout, scale, options.get("softcap"), options.get("s_aux"))


def scales_by_column(module: Any) -> bool:
    """Whether an attention module scales its queries by their index in the row, as Llama 4's temperature does."""
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def _get_interface(implementation: str, default: AttentionFunction) -> AttentionFunction:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    function = type(ALL_ATTENTION_FUNCTIONS).get_interface(ALL_ATTENTION_FUNCTIONS, implementation, default)
    return functools.partial(_attend, function)


def _attend(function: AttentionFunction, module: nn.Module, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    mask: Any = args[3] if len(args) > 3 else options.get("attention_mask")
    if not is_varlen_mask(mask):
        return function(module, *args, **options)

    query, key, value = args[:3]
    options.pop("attention_mask", None)
    if _watchers:
        _refuse_unknown_arguments(args[4:], options)
        _watchers[-1](AttentionCall(function, module, (query, key, value), mask, options))
    if isinstance(mask, VarlenMask) and mask.positions is not None and scales_by_column(module):
        query = _scaled_by_position(module, query, mask.positions)
    return attend_by_record(query, key, value, mask, options), None


def _refuse_unknown_arguments(positional: tuple[Any, ...], options: dict[str, Any]) -> None:
    if positional:
        raise UnsupportedAttentionError("its attention function takes more than a query, a key, a value and a mask")
    for name, value in options.items():
        if isinstance(value, Tensor) and value.ndim and name not in ("s_aux", *_UNREAD_TENSORS):
            raise UnsupportedAttentionError(f"its attention takes `{name}`, which varlen attention does not")


def _scaled_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Takes back the temperature of each query's index in the row, and gives it that of its position in its record."""

    def temperature(position: Tensor) -> Tensor:
        steps = torch.floor((position.float() + 1) / module.floor_scale)
        return 1 + module.attn_scale * torch.log1p(steps)

    columns = torch.arange(query.shape[2], device=query.device)
    correction = temperature(positions) / temperature(columns)
    return (query * correction[:, None, :, None]).to(query.dtype)
