"""Varlen attention tile by tile: on a CPU always, and on a GPU for what torch's varlen kernels lack.

A *tile* is a run of queries, and the run of keys that any of them may see. Only one tile's mask and scores exist at a
time, and the backward pass computes them again. With a window of 3 and tiles of 2 queries, a record of 7 tokens has:

    queries 0 1 2   keys 0 1 2       plainly causal, so it needs no mask
    queries 3 4     keys 1 2 3 4
    queries 5 6     keys 3 4 5 6

A CPU reads cu_seqlens, and its tiles follow the records. A GPU must not be waited for, so there the tiles follow from
the shapes alone, and their masks keep the records apart.

A tile runs torch's fused kernel, with its mask as a bias. No such kernel has a softcap, so with one it runs matmuls.
The loop lies inside one custom operator, so that the lengths of the records are no part of a compiled graph.

Here the query, the key and the value are (tokens, heads, size).
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.kernels.attention_sinks import gradient_of_sinks, output_with_sinks
from optforge.kernels.higher_order import differentiable_gradients
from optforge.runtime import private_attention

_CPU_TILE = 192  # From this many queries on, the CPU's flash kernel works in larger blocks.
_GPU_TILES = (1024, 512, 256, 128)
_MOST_GPU_SCORES = 2**24  # in one tile, over all heads
# Context parallelism patches the function in torch.nn.functional, and its all-to-alls must not run a second time here.
_TORCH_ATTENTION = F.scaled_dot_product_attention


class Visibility(NamedTuple):
    """Which keys each query sees: those before it in its record, and those of its group. See `VarlenMask`."""

    cu_seqlens: Tensor
    groups: Tensor | None
    max_seqlen: int
    window: int | None
    window_limits_groups: bool


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    allowed: Tensor | None  # It is (queries, keys), or None if the two are the same tokens and attention is causal.


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    visibility: Visibility,
    softcap: float | None,
    scale: float,
) -> Tensor:
    """Returns the output of attention without dropout. The three operands have one head size."""
    output, _ = _forward(query, key, value, sinks, *visibility, softcap, scale)
    return output


@torch.compiler.disable
def reference_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    visibility: Visibility,
    softcap: float | None,
    scale: float,
    dropout: float = 0.0,
    is_unfused: bool = False,
) -> Tensor:
    """The plain reference, which also has dropout. Autograd keeps the weights of every tile for its backward pass."""
    outputs = []
    for tile in _tiles(visibility, query, softcap):
        queries = _view(query, tile.queries)
        keys = _view(key, tile.keys)
        values = _view(value, tile.keys)
        if sinks is None and softcap is None and not is_unfused:
            is_causal = tile.allowed is None
            output = _TORCH_ATTENTION(
                queries, keys, values, tile.allowed, dropout, is_causal=is_causal, scale=scale, enable_gqa=True
            )
        else:
            scores = _masked(_scores(queries, keys, softcap, scale), tile)
            log_sum_exp = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                log_sum_exp = torch.logaddexp(log_sum_exp, sinks[:, None, None])
            weights = F.dropout((scores - log_sum_exp).exp(), dropout)
            output = _grouped_matmul(weights.to(values.dtype), values)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def gradients_with_graph(
    operands: list[Tensor | None], grad_output: Tensor, visibility: Visibility, softcap: float | None, scale: float
) -> list[Tensor | None]:
    """Returns the gradients of the query, the key, the value and the sinks, for a backward pass with `create_graph`."""

    def plain(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        return reference_attention(query, key, value, sinks, visibility, softcap, scale, is_unfused=True)

    return differentiable_gradients(plain, operands, grad_output)


# The tiles.


def _tiles(visibility: Visibility, query: Tensor, softcap: float | None) -> Iterator[_Tile]:
    if query.is_cpu:
        return _tiles_of_records(visibility, is_fused=softcap is None)
    return _tiles_of_shape(visibility, tokens=query.shape[0], heads=query.shape[1])


def _tiles_of_records(visibility: Visibility, is_fused: bool) -> Iterator[_Tile]:
    groups = None if visibility.groups is None else np.from_dlpack(visibility.groups)
    for start, end in pairwise(np.from_dlpack(visibility.cu_seqlens).tolist()):
        window = visibility.window or end - start
        has_groups = groups is not None and (groups[start:end] >= 0).any()
        causal_end = min(end, start + window) if is_fused and not has_groups else start
        if causal_end > start:
            yield _Tile(slice(start, causal_end), slice(start, causal_end), None)

        for first in range(causal_end, end, _CPU_TILE):
            queries = slice(first, min(end, first + _CPU_TILE))
            keys = slice(max(start, first - window + 1), queries.stop)
            if groups is not None and has_groups:
                own_groups = groups[queries][groups[queries] >= 0]
                members = start + np.flatnonzero(np.isin(groups[start:end], own_groups))
                keys = slice(int(members.min(initial=keys.start)), int(members.max(initial=keys.stop - 1)) + 1)
            yield _Tile(queries, keys, _allowed(visibility, queries, keys))


def _tiles_of_shape(visibility: Visibility, tokens: int, heads: int) -> Iterator[_Tile]:
    look_back = visibility.max_seqlen - 1
    look_ahead = 0 if visibility.groups is None else look_back
    if visibility.window is not None and (visibility.groups is None or visibility.window_limits_groups):
        look_back = min(look_back, visibility.window - 1)
    fitting = [size for size in _GPU_TILES if heads * size * (size + look_back + look_ahead) <= _MOST_GPU_SCORES]
    size = max(fitting, default=min(_GPU_TILES))

    cu_seqlens = visibility.cu_seqlens
    record = torch.searchsorted(cu_seqlens, torch.arange(tokens, device=cu_seqlens.device), right=True)
    for first in range(0, tokens, size):
        queries = slice(first, min(tokens, first + size))
        keys = slice(max(0, first - look_back), min(tokens, queries.stop + look_ahead))
        in_same_record = record[queries, None] == record[keys]
        yield _Tile(queries, keys, _allowed(visibility, queries, keys) & in_same_record)


def _allowed(visibility: Visibility, queries: slice, keys: slice) -> Tensor:
    """Returns the mask of a tile, as if all its tokens were in one record."""
    shape = (queries.stop - queries.start, keys.stop - keys.start)
    own_diagonal = queries.start - keys.start  # There each query meets its own key.

    def within_window(mask: Tensor) -> Tensor:
        return mask if visibility.window is None else mask.triu(own_diagonal - visibility.window + 1)

    allowed = within_window(visibility.cu_seqlens.new_ones(shape, dtype=torch.bool).tril(own_diagonal))
    if visibility.groups is None:
        return allowed
    group_of_query = visibility.groups[queries, None]
    in_same_group = (group_of_query == visibility.groups[keys]) & (group_of_query >= 0)
    return allowed | (within_window(in_same_group) if visibility.window_limits_groups else in_same_group)


def _view(tensor: Tensor, tokens: slice) -> Tensor:
    """Returns a view of some tokens as (1, heads, length, ...), which is how the kernels take them."""
    return tensor[tokens].transpose(0, 1)[None]


# One tile. Its operands are such views.


def _tile_forward(operands: list[Tensor], tile: _Tile, softcap: float | None, scale: float) -> tuple[Tensor, Tensor]:
    query, key, value = operands
    if softcap is not None:
        scores = _masked(_scores(query, key, softcap, scale), tile)
        log_sum_exp = scores.logsumexp(-1)
        weights = scores.sub_(log_sum_exp[..., None]).exp_()
        return _grouped_matmul(weights.to(value.dtype), value), log_sum_exp
    if query.is_cpu and tile.allowed is None:
        return private_attention.cpu_attention(query, key, value, scale=scale)
    bias = _bias(tile, query)
    if query.is_cpu:
        return private_attention.cpu_attention(query, key, value, scale=scale, bias=bias)
    return private_attention.biased_attention(query, *_ungrouped(query, key, value), scale=scale, bias=bias)


def _tile_backward(operands: list[Tensor], tile: _Tile, softcap: float | None, scale: float) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, the key and the value. The last two may have one head for each query head."""
    grad_output, query, key, value, output, log_sum_exp = operands
    if softcap is None:
        if query.is_cpu and tile.allowed is None:
            return private_attention.cpu_attention_backward(*operands, scale=scale)
        bias = _bias(tile, query)
        if query.is_cpu:
            return private_attention.cpu_attention_backward(*operands, scale=scale, bias=bias)
        operands = [grad_output, query, *_ungrouped(query, key, value), output, log_sum_exp]
        return private_attention.biased_attention_backward(*operands, scale=scale, bias=bias)

    scores = _scores(query, key, softcap, scale)
    weights = _masked(scores, tile).sub_(log_sum_exp[..., None]).exp_()
    grad_value = weights.to(value.dtype).mT @ grad_output
    along_output = (grad_output.to(weights.dtype) * output).sum(-1, keepdim=True)
    grad_scores = weights.mul_(_grouped_matmul(grad_output, value.mT) - along_output)
    slope_of_softcap = scores.div_(softcap).square_().neg_().add_(1)
    grad_products = grad_scores.mul_(slope_of_softcap).to(query.dtype)
    return _grouped_matmul(grad_products, key) * scale, grad_products.mT @ query * scale, grad_value


def _scores(query: Tensor, key: Tensor, softcap: float | None, scale: float) -> Tensor:
    products = _grouped_matmul(query * scale, key.mT)
    scores = products.to(torch.promote_types(products.dtype, torch.float32))
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def _masked(scores: Tensor, tile: _Tile) -> Tensor:
    allowed = tile.allowed
    if allowed is None:
        allowed = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    return scores.where(allowed, -torch.inf)


def _bias(tile: _Tile, query: Tensor) -> Tensor:
    return _masked(query.new_zeros(query.shape[2], tile.keys.stop - tile.keys.start), tile)


def _grouped_matmul(by_query_head: Tensor, by_key_head: Tensor) -> Tensor:
    """Multiplies the matrix of each query head by that of its key head, which is not repeated for this."""
    _, heads, rows, columns = by_query_head.shape
    stacked = by_query_head.reshape(1, by_key_head.shape[1], -1, columns)
    return (stacked @ by_key_head).view(1, heads, rows, -1)


def _ungrouped(query: Tensor, *grouped: Tensor) -> list[Tensor]:
    return [tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in grouped]


# The operators.


@torch.library.custom_op("optforge::record_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    groups: Tensor | None,
    max_seqlen: int,
    window: int | None,
    window_limits_groups: bool,
    softcap: float | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp that the backward pass needs."""
    visibility = Visibility(cu_seqlens, groups, max_seqlen, window, window_limits_groups)
    output, log_sum_exp = _empty_results(query)
    with torch.autocast(query.device.type, enabled=False):
        for tile in _tiles(visibility, query, softcap):
            operands = [_view(query, tile.queries), _view(key, tile.keys), _view(value, tile.keys)]
            tile_output, tile_log_sum_exp = _tile_forward(operands, tile, softcap, scale)
            _view(output, tile.queries).copy_(tile_output)
            _view(log_sum_exp, tile.queries).copy_(tile_log_sum_exp)
    if sinks is None:
        return output, log_sum_exp
    return output_with_sinks(output, log_sum_exp, sinks), torch.logaddexp(log_sum_exp, sinks)


@torch.library.custom_op("optforge::record_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    cu_seqlens: Tensor,
    groups: Tensor | None,
    max_seqlen: int,
    window: int | None,
    window_limits_groups: bool,
    softcap: float | None,
    scale: float,
) -> list[Tensor]:
    """Returns the gradients of the query, the key and the value."""
    visibility = Visibility(cu_seqlens, groups, max_seqlen, window, window_limits_groups)
    grad_query = query.new_empty(query.shape)
    # Tiles share keys, so these are sums.
    grad_key = key.new_zeros(key.shape, dtype=log_sum_exp.dtype)
    grad_value = value.new_zeros(value.shape, dtype=log_sum_exp.dtype)
    key_heads = key.shape[1]

    with torch.autocast(query.device.type, enabled=False):
        for tile in _tiles(visibility, query, softcap):
            operands = [_view(grad_output, tile.queries), _view(query, tile.queries)]
            operands += [_view(key, tile.keys), _view(value, tile.keys)]
            operands += [_view(output, tile.queries), _view(log_sum_exp, tile.queries)]
            of_query, of_key, of_value = _tile_backward(operands, tile, softcap, scale)
            _view(grad_query, tile.queries).copy_(of_query)
            for total, part in ((grad_key, of_key), (grad_value, of_value)):
                if part.shape[1] != key_heads:
                    part = part.unflatten(1, (key_heads, -1)).sum(2)
                _view(total, tile.keys).add_(part)
    return [grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)]


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    output = query.new_empty(query.shape)
    log_sum_exp = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
    return output, log_sum_exp


def _empty_gradients(grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, sinks, cu_seqlens, groups, *ctx.settings = inputs
    ctx.save_for_backward(query, key, value, *output, cu_seqlens, groups, sinks)


def _gradients(ctx: Any, grad_output: Tensor, grad_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, output, log_sum_exp, cu_seqlens, groups, sinks = ctx.saved_tensors
    if torch.is_grad_enabled():
        max_seqlen, window, window_limits_groups, softcap, scale = ctx.settings
        visibility = Visibility(cu_seqlens, groups, max_seqlen, window, window_limits_groups)
        with_graph = gradients_with_graph([query, key, value, sinks], grad_output, visibility, softcap, scale)
        return *with_graph, None, None, *[None] * len(ctx.settings)

    gradients = _backward(grad_output, query, key, value, output, log_sum_exp, cu_seqlens, groups, *ctx.settings)
    grad_sinks = None
    if sinks is not None and ctx.needs_input_grad[3]:
        grad_sinks = gradient_of_sinks(grad_output, output, log_sum_exp, sinks)
    return *gradients, grad_sinks, None, None, *[None] * len(ctx.settings)


_forward.register_fake(_empty_results)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_gradients, setup_context=_save_for_backward)
