"""Calls code that knows nothing of records on groups of them (records.py), and joins its outputs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.kernels.varlen_attention import is_varlen_mask
from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.mixers.records import Group, Regrouping

Arguments = dict[int | str, Any]
"""The arguments of one call. A positional one is under its index, and any other under its keyword."""


class MaskForm(NamedTuple):
    """How a layer expects its dense attention mask."""

    argument: int | str
    dtype: torch.dtype
    attended: float  # the entry for a key that the query attends to
    hidden: float  # the entry for any other
    counts_tokens: bool = False  # Sparse attention gets no dense mask, but 0, 1, ..., length in each row.


_SDPA_MASK = MaskForm("attention_mask", torch.bool, attended=True, hidden=False)


def as_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Joins a call's positional and keyword arguments."""
    return dict(enumerate(args)) | kwargs


def call_with(function: Callable[..., Any], arguments: Arguments) -> Any:
    """The inverse of `as_arguments`, as a call of `function`."""
    args = [value for name, value in arguments.items() if isinstance(name, int)]
    kwargs = {name: value for name, value in arguments.items() if isinstance(name, str)}
    return function(*args, **kwargs)


def is_dense_mask(value: Any, length: int) -> bool:
    """Returns whether this is a mask of (rows, heads, queries, keys) for rows of `length` tokens."""
    return isinstance(value, Tensor) and value.shape[2:] == (length, length) and not is_varlen_mask(value)


def split_arguments(arguments: Arguments, regrouping: Regrouping, mask_form: MaskForm | None = None) -> list[Arguments]:
    """Returns the arguments for each group. With a dense mask among them, each group has to be one record.

    Args:
        arguments: Those for all the records together.
        regrouping: The groups.
        mask_form: What takes the place of a varlen mask. None is for a layer that needs no mask to be causal.
    """
    length = regrouping.shape[1]
    calls: list[Arguments] = [{} for _ in regrouping.groups]
    for name, value in arguments.items():
        # The decoder may have cast the varlen mask on its way, as MPT does.
        is_in_place_of_mask = mask_form is not None and name == mask_form.argument and value is not None
        parts: list[Any]
        if is_dense_mask(value, length):
            parts = [_diagonal_block(value, group, length) for group in regrouping.groups]
        elif is_varlen_mask(value) or is_in_place_of_mask:
            parts = [_mask_for(group, value, mask_form) for group in regrouping.groups]
        else:
            split = [regrouping.split(tensor) for tensor in tensors_in(value)]
            parts = [with_tensors(value, [each[number] for each in split]) for number in range(len(calls))]
        for call, part in zip(calls, parts, strict=True):
            call[name] = part
    return calls


def join_outputs(outputs: list[Any], regrouping: Regrouping, weights: Iterable[Tensor] = ()) -> Any:
    """Returns the output for all the records together, from that of each group.

    A layer may return one of its own `weights`, such as a bias that its block adds later. That is handed on as it is.
    """
    weight_ids = {id(weight) for weight in weights}
    by_group = [tensors_in(output) for output in outputs]
    joined: list[Any] = []
    for tensors in zip(*by_group, strict=True):
        joined.append(tensors[0] if id(tensors[0]) in weight_ids else regrouping.join(tensors))
    return with_tensors(outputs[0], joined)


def _mask_for(group: Group, varlen_mask: Any, form: MaskForm | None) -> Tensor | None:
    """Returns the dense mask that attends as `varlen_mask` does within one record."""
    window = None
    chunk = None
    if not isinstance(varlen_mask, Tensor):
        window = varlen_mask.window
        chunk = varlen_mask.chunk
    if form is None and window is None and chunk is None:
        return None
    form = form or _SDPA_MASK
    rows, length = group.shape
    device = tensors_in(varlen_mask)[0].device
    if form.counts_tokens:
        return torch.arange(length + 1, dtype=form.dtype, device=device).repeat(rows, 1)

    keys = torch.arange(length, device=device)
    queries = keys[:, None]
    attends = keys <= queries
    if window is not None:
        attends &= keys > queries - window
    if chunk is not None:
        attends &= keys // chunk == queries // chunk
    hidden = form.hidden
    if form.dtype.is_floating_point:
        hidden = max(hidden, torch.finfo(form.dtype).min)
    mask = torch.full((length, length), hidden, dtype=form.dtype, device=device)
    return mask.masked_fill_(attends, form.attended).expand(rows, 1, length, length)


def _diagonal_block(mask: Tensor, group: Group, length: int) -> Tensor:
    (start,) = group.starts
    row, column = divmod(int(start), length)
    tokens = slice(column, column + int(group.lengths[0]))
    return mask[row if len(mask) > 1 else 0, None, :, tokens, tokens]
