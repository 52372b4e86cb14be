"""The gated delta rule of delta_rule.py as batched matmuls over chunks of 64 tokens, forward and backward.

Within one chunk, with Q, K and V for its rows of queries, keys and values, and S for the state that it starts from:

    between[i, j]   the decay from token j to token i; zero if j is later than i, or in another record
    from_start[i]   the decay from the chunk's start to token i; zero if a record begins on the way
    to_end[j]       the decay from token j to the chunk's end; likewise

    U = inverse(I + strictly_lower(beta * K K^T * between)) (beta * (V - from_start * K S))     # the corrections
    output = from_start * Q S + (Q K^T * between) U
    next S = from_start[-1] * S + (to_end * K)^T U

Records are kept apart by those zeros alone. So no shape depends on their lengths, and the host never reads them. Only
the state is carried in a loop. Everything else runs for all chunks at once, as (chunks, batch * heads, 64, size).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

NORM_EPS = 1e-6
_CHUNK = 64
_LOWEST_LOG_DECAY = -60.0  # A stronger decay counts as zero, since denormal numbers are slow on a CPU.


class _Chunks(NamedTuple):
    """What both passes compute from the inputs. Numbers that belong to a token have a last dimension of 1."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    between: Tensor
    from_start: Tensor
    to_end: Tensor
    inverse: Tensor
    state_reader: Tensor  # U is `inverse (beta * V) - state_reader S`.
    corrections: Tensor  # U
    states: Tensor  # S


def forward(operands: list[Tensor], seq_idx: Tensor) -> Tensor:
    """Returns the output for the five `operands` of `gated_delta_rule`."""
    query, _key, value, *_ = operands
    with _arithmetic_for(query):
        chunks = _run_chunks(operands, seq_idx)
        scores = (chunks.query @ chunks.key.mT).mul_(chunks.between)
        output = (chunks.query @ chunks.states).mul_(chunks.from_start)
        output += scores @ chunks.corrections
        return _as_rows(output, value.shape, query.dtype)


def backward(upstream: Tensor, operands: list[Tensor], seq_idx: Tensor) -> list[Tensor]:
    """Returns the gradient of each of the five `operands`."""
    query, key, value, log_decay, beta = operands
    with _arithmetic_for(query):
        d_query, d_key, d_value, d_log_decay, d_beta = _chunk_gradients(
            _as_chunks(upstream), _run_chunks(operands, seq_idx)
        )
        return [
            _through_unit_length(_as_rows(d_query, value.shape, torch.float32), query, key.shape[-1] ** -0.5),
            _through_unit_length(_as_rows(d_key, value.shape, torch.float32), key, 1.0),
            _as_rows(d_value, value.shape, value.dtype),
            _as_rows(d_log_decay, value.shape, log_decay.dtype).squeeze(-1),
            _as_rows(d_beta, value.shape, beta.dtype).squeeze(-1),
        ]


def _run_chunks(operands: list[Tensor], seq_idx: Tensor) -> _Chunks:
    query, key, value, log_decay, beta = operands
    heads = value.shape[2]
    query = _unit_length(query, heads).mul_(query.shape[-1] ** -0.5)
    key = _unit_length(key, heads)
    value = _as_chunks(value)
    beta = _as_chunks(beta[..., None])
    between, from_start, to_end = _decays(log_decay, seq_idx)

    # The solver reads only the strictly lower triangle, and takes the diagonal to be 1.
    system = (key @ key.mT).mul_(between).mul_(beta)
    identity = torch.eye(_CHUNK, device=key.device, dtype=key.dtype).expand_as(system)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    state_reader = (inverse * (beta * from_start).mT) @ key
    corrections = (inverse * beta.mT) @ value

    decayed_key = key * to_end
    states = key.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    for chunk in range(1, len(states)):
        before = chunk - 1
        torch.mul(states[before], from_start[before, :, -1:], out=states[chunk])
        states[chunk].baddbmm_(decayed_key[before].mT, corrections[before])
        corrections[chunk].baddbmm_(state_reader[chunk], states[chunk], alpha=-1)
    return _Chunks(query, key, value, beta, between, from_start, to_end, inverse, state_reader, corrections, states)


def _chunk_gradients(d_output: Tensor, chunks: _Chunks) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of the scaled queries and keys, the values, the log decays and beta, all as chunks."""
    query, key, value, beta, between, from_start, to_end, inverse, state_reader, corrections, states = chunks
    scores = (query @ key.mT).mul_(between)

    # The gradient of the state goes backward through the chunks. `d_next` is that of the state that a chunk leaves.
    d_corrections = scores.mT @ d_output
    decayed_query = query * from_start
    decayed_key = key * to_end
    d_next = torch.zeros_like(states)
    for chunk in range(len(states) - 1, 0, -1):
        before = chunk - 1
        torch.mul(d_next[chunk], from_start[chunk, :, -1:], out=d_next[before])
        d_next[before].baddbmm_(decayed_query[chunk].mT, d_output[chunk])
        d_next[before].baddbmm_(state_reader[chunk].mT, d_corrections[chunk], alpha=-1)
        d_corrections[before].baddbmm_(decayed_key[before], d_next[before])
    del decayed_query, decayed_key

    # These are the three ways in which a token meets the state: its query reads, its key reads, and its key writes.
    d_right_side = inverse.mT @ d_corrections
    d_query = (d_output @ states.mT).mul_(from_start)
    by_reading = (d_right_side @ states.mT).mul_(from_start)
    d_key = (corrections @ d_next.mT).mul_(to_end)
    read = _dot(by_reading, key)
    written = _dot(d_key, key)
    d_beta = _dot(d_right_side, value) - read
    d_total = _dot(d_query, query) - beta * read - written  # the gradient of the log decay since the chunk's start
    carried = _dot(states, d_next).sum(-2, keepdim=True) * from_start[..., -1:, :]
    d_total[..., -1:, :] += written.sum(-2, keepdim=True) + carried
    d_key.addcmul_(by_reading, beta, value=-1)
    del d_corrections, d_next, by_reading

    # These are the ways in which two tokens of one chunk meet: in the scores, and in the triangular system.
    d_scores = d_output @ corrections.mT
    d_system = (d_right_side @ corrections.mT).tril_(-1).mul_(between).neg_()
    through_keys = (key @ key.mT).mul_(d_system)
    d_beta += through_keys.sum(-1, keepdim=True)
    d_log_between = scores.mul_(d_scores).addcmul_(through_keys, beta).tril_(-1)
    d_total += (d_log_between.sum(-1) - d_log_between.sum(-2))[..., None]
    d_scores *= between
    d_system *= beta
    d_query += d_scores @ key
    d_key += d_scores.mT @ query
    d_key += (d_system + d_system.mT) @ key

    d_log_decay = d_total.flip(-2).cumsum(-2).flip(-2)
    return d_query, d_key, d_right_side.mul_(beta), d_log_decay, d_beta


def _decays(log_decay: Tensor, seq_idx: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `between`, `from_start` and `to_end` of the header."""
    begins_record = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
    begun = _as_chunks(begins_record[..., None, None].expand(*log_decay.shape, 1)).cumsum(-2)
    total = _as_chunks(log_decay[..., None]).cumsum(-2)

    def decay(logarithm: Tensor, is_reached: Tensor) -> Tensor:
        is_felt = is_reached & (logarithm > _LOWEST_LOG_DECAY)
        return logarithm.clamp(_LOWEST_LOG_DECAY, 0).exp_().mul_(is_felt)

    between = decay(total - total.mT, begun == begun.mT).tril_()
    from_start = decay(total, begun == 0)
    to_end = between[..., -1:, :].mT
    return between, from_start, to_end


def _as_chunks(rows: Tensor) -> Tensor:
    """Copies (batch, length, heads, size) to fp32 chunks. Zeros fill up the last chunk, and change no state."""
    missing = -rows.shape[1] % _CHUNK
    if missing:
        rows = F.pad(rows, (0, 0, 0, 0, 0, missing))
    chunks = rows.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)
    return chunks.to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)


def _as_rows(chunks: Tensor, value_shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The inverse of `_as_chunks`."""
    batch, length, heads, _ = value_shape
    rows = chunks.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4)
    rows = rows.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return rows.flatten(1, 2)[:, :length].contiguous()


def _unit_length(vectors: Tensor, heads: int) -> Tensor:
    """Returns the queries or the keys as chunks, with one for each of `heads`, and scaled to length 1."""
    if vectors.shape[2] != heads:
        vectors = vectors.repeat_interleave(heads // vectors.shape[2], 2)
    chunks = _as_chunks(vectors)
    return chunks.mul_(_inverse_length(chunks))


def _through_unit_length(d_scaled: Tensor, vectors: Tensor, scale: float) -> Tensor:
    """Takes the gradient of the queries or keys as `_run_chunks` scales them back to the given `vectors`."""
    if d_scaled.shape != vectors.shape:
        d_scaled = d_scaled.unflatten(2, (vectors.shape[2], -1)).sum(3)
    inverse_length = _inverse_length(vectors)
    unit = vectors * inverse_length
    d_scaled.addcmul_(unit, _dot(d_scaled, unit), value=-1)
    return d_scaled.mul_(inverse_length * scale).to(vectors.dtype)


def _inverse_length(vectors: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=torch.float32)
    return lengths.square_().add_(NORM_EPS).rsqrt_()


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


@contextmanager
def _arithmetic_for(query: Tensor) -> Iterator[None]:
    """Computes in fp32. For half-precision inputs a GPU multiplies in TF32, which holds all of their digits."""
    matmul = torch.backends.cuda.matmul
    turns_on_tf32 = query.is_cuda and query.dtype.itemsize == 2 and matmul.fp32_precision != "tf32"
    before = matmul.fp32_precision
    if turns_on_tf32:
        matmul.fp32_precision = "tf32"
    try:
        with torch.autocast(query.device.type, enabled=False):
            yield
    finally:
        if turns_on_tf32:
            matmul.fp32_precision = before
