"""The values of CUDA's fused attention kernels, in fp32. The parameters are the operators' own.

They take a batch of rows, or with `cu_seqlens` one row of records that lie end to end. Either way the work is done
record by record. What the real kernels would leave unwritten is NaN here: the rows that belong to no record,
and a record that is longer than the stated longest.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_CAUSAL_FROM_TOP_LEFT = 1  # one of the memory-efficient kernel's mask types
_LSE_ALIGNMENT = 32  # that kernel pads the rows of its log-sum-exp to a multiple of this


@dataclass
class _Record:
    row: int
    queries: slice
    keys: slice

    @property
    def length(self) -> int:
        return self.queries.stop - self.queries.start


@dataclass
class _Attention:
    """One call, on tensors of (batch, length, heads, size)."""

    query: Tensor
    key: Tensor
    value: Tensor
    records: list[_Record]
    scale: float | None
    dropout: float
    seed: Tensor | None  # of the dropout
    look_back: int | None  # how many keys before its own a query sees; None is all
    look_ahead: int | None
    aligns_ends: bool = True  # whether the last query or the first one lies on its key, if there are fewer queries
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        if self.scale is None:
            self.scale = self.query.shape[-1] ** -0.5
        self.generator = torch.Generator().manual_seed(int(self.seed.flatten()[0]) if self.dropout else 0)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of the scores as (batch, heads, length)."""
        batch, length, heads, _ = self.query.shape
        output = torch.full((batch, length, heads, self.value.shape[-1]), torch.nan)
        lse = torch.full((batch, heads, length), torch.nan)
        for record in self.records:
            query, key, value = self._operands(record)
            scores = self._scores(record, query, key)
            own_lse = scores.logsumexp(-1)
            weights = _probabilities(scores, own_lse) * self._dropout_factors(scores)
            output[record.row, record.queries] = (weights @ value).transpose(0, 1)
            lse[record.row, :, record.queries] = own_lse
        return output, lse

    def backward(self, upstream: Tensor, output: Tensor, lse: Tensor) -> list[Tensor | None]:
        """The gradients of query, key, value and bias. Like the kernels, it relies on `output` and `lse` as given."""
        query_gradient = torch.full(self.query.shape, torch.nan)
        key_gradient = torch.full(self.key.shape, torch.nan)
        value_gradient = torch.full(self.value.shape, torch.nan)
        bias_gradient = None
        if self.bias is not None:
            bias_gradient = torch.zeros(len(self.query), self.query.shape[2], self.query.shape[1], self.key.shape[1])
        for record in self.records:
            query, key, value = self._operands(record)
            own_upstream = _heads_first(upstream[record.row, record.queries])
            own_output = _heads_first(output[record.row, record.queries])
            scores = self._scores(record, query, key)
            probabilities = _probabilities(scores, lse[record.row, :, record.queries])
            factors = self._dropout_factors(scores)
            along_output = (own_upstream * own_output).sum(-1, keepdim=True)
            score_gradient = probabilities * (own_upstream @ value.mT * factors - along_output)
            query_gradient[record.row, record.queries] = (score_gradient @ key * self.scale).transpose(0, 1)
            key_gradient[record.row, record.keys] = self._by_key_head(score_gradient.mT @ query * self.scale)
            value_gradient[record.row, record.keys] = self._by_key_head((probabilities * factors).mT @ own_upstream)
            if bias_gradient is not None:
                bias_gradient[record.row] = score_gradient
        return [query_gradient, key_gradient, value_gradient, bias_gradient]

    def _operands(self, record: _Record) -> tuple[Tensor, Tensor, Tensor]:
        """As (heads, length, size), with a key and a value for each query head."""
        group_size = self.query.shape[2] // self.key.shape[2]
        query = _heads_first(self.query[record.row, record.queries])
        key = _heads_first(self.key[record.row, record.keys]).repeat_interleave(group_size, 0)
        value = _heads_first(self.value[record.row, record.keys]).repeat_interleave(group_size, 0)
        return query, key, value

    def _by_key_head(self, gradient: Tensor) -> Tensor:
        return gradient.unflatten(0, (self.key.shape[2], -1)).sum(1).transpose(0, 1)

    def _scores(self, record: _Record, query: Tensor, key: Tensor) -> Tensor:
        scores = query @ key.mT * self.scale
        if self.bias is not None:
            scores += self.bias[record.row]
        query_count, key_count = scores.shape[1:]
        own_keys = torch.arange(query_count) + (key_count - query_count if self.aligns_ends else 0)
        distance_ahead = torch.arange(key_count) - own_keys[:, None]
        if self.look_ahead is not None:
            scores.masked_fill_(distance_ahead > self.look_ahead, -torch.inf)
        if self.look_back is not None:
            scores.masked_fill_(distance_ahead < -self.look_back, -torch.inf)
        return scores

    def _dropout_factors(self, scores: Tensor) -> Tensor | float:
        if not self.dropout:
            return 1.0
        return (torch.rand(scores.shape, generator=self.generator) >= self.dropout) / (1 - self.dropout)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.float().transpose(0, 1)


def _probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    """A query that sees no key gets zeros."""
    return (scores - lse[..., None]).exp().masked_fill(scores == -torch.inf, 0)


def _records(query: Tensor, key: Tensor, query_ends: Any, key_ends: Any, longest: Any) -> list[_Record]:
    if query_ends is None:
        return [_Record(row, slice(0, query.shape[1]), slice(0, key.shape[1])) for row in range(len(query))]
    spans = zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True)
    records = [_Record(0, slice(*query_span), slice(*key_span)) for query_span, key_span in spans]
    return [record for record in records if 0 < record.length <= longest]


def _new_seed(dropout: float, count: int) -> Tensor | None:
    return torch.randint(2**62, (count,)) if dropout else None


def _refuse_options(options: dict[str, Any]) -> None:
    given = [name for name, value in options.items() if value is not None]
    if given:
        raise NotImplementedError(f"The simulated GPU's attention does not know {', '.join(given)}.")


# ---- Flash attention. Its row of records has no batch dimension, and its log-sum-exp is then (heads, tokens). ----


def _flash(
    operands: list[Tensor], records: tuple, dropout: float, is_causal: bool, seed: Any, options: dict[str, Any]
) -> _Attention:
    if records[0] is not None:
        operands = [operand[None] for operand in operands]
    look_back = options.pop("window_size_left", None)
    look_ahead = options.pop("window_size_right", None)
    if look_back == -1:
        look_back = None
    if look_ahead == -1:
        look_ahead = None
    if is_causal:
        look_ahead = 0
    scale = options.pop("scale", None)
    options.pop("num_splits", None)  # only divides the work
    _refuse_options(options)
    return _Attention(*operands, _records(*operands[:2], *records), scale, dropout, seed, look_back, look_ahead)


def flash_forward(
    query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, **options
):
    seed = _new_seed(dropout_p, 2)
    attention = _flash([query, key, value], (cum_seq_q, cum_seq_k, max_q), dropout_p, is_causal, seed, options)
    return *attention.forward(), seed


def flash_backward(
    upstream, query, key, value, out, lse, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, seed, _, **options
):
    attention = _flash([query, key, value], (cum_seq_q, cum_seq_k, max_q), dropout_p, is_causal, seed, options)
    if cum_seq_q is not None:
        return attention.backward(upstream[None], out[None], lse[None])
    return attention.backward(upstream, out, lse)


# ---- Memory-efficient attention. Its log-sum-exp is (records, heads, the longest record's padded length). ----


def _efficient(
    operands: list[Tensor], bias: Any, records: tuple, dropout: float, mask_type: int, seed: Any, options: dict
) -> _Attention:
    window = options.pop("window_size", None)
    scale = options.pop("scale", None)
    options.pop("num_splits_key", None)  # these two only divide the work and lay out the results
    options.pop("shared_storage_dqdkdv", None)
    _refuse_options(options)
    return _Attention(
        *operands,
        _records(*operands[:2], *records),
        scale,
        dropout,
        seed,
        look_back=window - 1 if window else None,
        look_ahead=0 if mask_type else None,
        aligns_ends=mask_type != _CAUSAL_FROM_TOP_LEFT,
        bias=bias,
    )


def _lse_row(record: _Record, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return record.row
    return int((cu_seqlens[1:] <= record.queries.start).sum())


def efficient_forward(
    query, key, value, bias, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, mask_type, wants_lse=False, **options
):
    seed = _new_seed(dropout_p, 1)
    records = cu_seqlens_q, cu_seqlens_k, max_q
    attention = _efficient([query, key, value], bias, records, dropout_p, mask_type, seed, options)
    output, lse = attention.forward()

    record_count = len(query) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    longest = query.shape[1] if cu_seqlens_q is None else max_q
    padded_length = longest + -longest % _LSE_ALIGNMENT
    lse_by_record = torch.full((record_count, query.shape[2], padded_length), torch.inf)
    for record in attention.records:
        lse_by_record[_lse_row(record, cu_seqlens_q), :, : record.length] = lse[record.row, :, record.queries]
    return output, lse_by_record, seed


def efficient_backward(upstream, query, key, value, bias, out, cu_seqlens_q, cu_seqlens_k, max_q, *rest, **options):
    _max_k, lse_by_record, dropout_p, seed, _offset, mask_type, _bias_requires_grad = rest
    records = cu_seqlens_q, cu_seqlens_k, max_q
    attention = _efficient([query, key, value], bias, records, dropout_p, mask_type, seed, options)

    batch, length, heads, _ = query.shape
    lse = torch.full((batch, heads, length), torch.nan)
    for record in attention.records:
        lse[record.row, :, record.queries] = lse_by_record[_lse_row(record, cu_seqlens_q), :, : record.length]
    return attention.backward(upstream, out, lse)


# ---- cuDNN's attention, whose tensors are (batch, heads, length, size) ----


def _cudnn(operands: list[Tensor], bias: Any, dropout: float, is_causal: bool, seed: Any, options: dict) -> _Attention:
    operands = [operand.transpose(1, 2) for operand in operands]
    if bias is not None:
        bias = bias.expand(len(operands[0]), -1, -1, -1)
    mask_type = _CAUSAL_FROM_TOP_LEFT if is_causal else 0
    return _efficient(operands, bias, (None, None, None), dropout, mask_type, seed, options)


def cudnn_forward(query, key, value, bias, _q, _k, max_q, max_k, wants_lse, dropout_p=0, is_causal=False, **options):
    seed = _new_seed(dropout_p, 1)
    output, lse = _cudnn([query, key, value], bias, dropout_p, is_causal, seed, options).forward()
    return output.transpose(1, 2), lse, None, None, None, None, seed


def cudnn_backward(upstream, query, key, value, out, lse, seed, _offset, bias, *rest, **options):
    *_, dropout_p, is_causal = rest
    attention = _cudnn([query, key, value], bias, dropout_p, is_causal, seed, options)
    *gradients, _ = attention.backward(upstream.transpose(1, 2), out.transpose(1, 2), lse.squeeze(-1))
    return [gradient.transpose(1, 2) for gradient in gradients]
