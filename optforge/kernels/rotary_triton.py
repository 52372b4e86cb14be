# mypy: ignore-errors
"""The GPU kernel of rotary.py.

A *row* is one head of one token. Each program turns ROWS rows. The first programs take the queries' rows, and the
others the keys'.
"""

import triton
import triton.language as tl
from torch import Tensor

from optforge.kernels import formats

_PAIRS_A_PROGRAM = 1024
_HALVES = tl.constexpr(formats.HALVES)
_ADJACENT = tl.constexpr(formats.ADJACENT)


def launch(
    heads: list[Tensor],
    results: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    pairs: int,
    read: int,
    written: int,
    table: int,
    sign: int,
    transposed: bool,
) -> None:
    """Turns `heads` into `results`. The arguments after `sin` are the fields of a `RotaryForm`."""
    batch, _, length, size = heads[0].shape
    columns = triton.next_power_of_2(pairs)
    passed_columns = triton.next_power_of_2(size - 2 * pairs) if size > 2 * pairs else 0
    rows = max(1, _PAIRS_A_PROGRAM // max(columns, passed_columns))
    programs = [triton.cdiv(batch * length * each.shape[1], rows) for each in heads]
    operands = []
    for source, target in zip(heads, results, strict=True):
        operands += [source, target, source.shape[1], *source.stride()[:3], *target.stride()[:3]]
    if len(heads) == 1:  # There are no keys.
        operands += [None] * len(operands)
    _rotary_kernel[(sum(programs),)](
        *operands,
        cos,
        sin,
        cos.stride(0) if len(cos) > 1 else 0,
        cos.stride(1),
        batch,
        length,
        programs[0],
        SIZE=size,
        PAIRS=pairs,
        READ=read,
        WRITTEN=written,
        TABLE=table,
        SIGN=sign,
        TRANSPOSED=transposed,
        ROWS=rows,
        COLUMNS=columns,
        PASSED_COLUMNS=passed_columns,
    )


# Unpadded batches differ in length at every step, and must not each get a kernel of their own.
@triton.jit(do_not_specialize=["batch", "length", "query_programs"])
def _rotary_kernel(
    query, new_query, query_heads, query_batch_step, query_head_step, query_token_step,
    new_query_batch_step, new_query_head_step, new_query_token_step,
    key, new_key, key_heads, key_batch_step, key_head_step, key_token_step,
    new_key_batch_step, new_key_head_step, new_key_token_step,
    cos, sin, table_batch_step, table_token_step, batch, length, query_programs,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, READ: tl.constexpr, WRITTEN: tl.constexpr, TABLE: tl.constexpr,
    SIGN: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PASSED_COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if program < query_programs:
        _turn_rows(
            program, query, new_query, query_heads, query_batch_step, query_head_step, query_token_step,
            new_query_batch_step, new_query_head_step, new_query_token_step,
            cos, sin, table_batch_step, table_token_step, batch, length,
            SIZE, PAIRS, READ, WRITTEN, TABLE, SIGN, TRANSPOSED, ROWS, COLUMNS, PASSED_COLUMNS,
        )  # fmt: skip
    elif key is not None:
        _turn_rows(
            program - query_programs, key, new_key, key_heads, key_batch_step, key_head_step, key_token_step,
            new_key_batch_step, new_key_head_step, new_key_token_step,
            cos, sin, table_batch_step, table_token_step, batch, length,
            SIZE, PAIRS, READ, WRITTEN, TABLE, SIGN, TRANSPOSED, ROWS, COLUMNS, PASSED_COLUMNS,
        )  # fmt: skip


@triton.jit
def _turn_rows(
    program, source, target, heads, source_batch_step, source_head_step, source_token_step,
    target_batch_step, target_head_step, target_token_step,
    cos, sin, table_batch_step, table_token_step, batch, length,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, READ: tl.constexpr, WRITTEN: tl.constexpr, TABLE: tl.constexpr,
    SIGN: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PASSED_COLUMNS: tl.constexpr,
):  # fmt: skip
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    head = (row % heads).to(tl.int64)
    token = (row // heads % length).to(tl.int64)
    sample = (row // heads // length).to(tl.int64)
    source += sample * source_batch_step + head * source_head_step + token * source_token_step
    target += sample * target_batch_step + head * target_head_step + token * target_token_step
    angles = sample * table_batch_step + token * table_token_step

    pair = tl.arange(0, COLUMNS)[None, :]
    inside = (sample < batch) & (pair < PAIRS)
    a, b = _load_pairs(source, pair, inside, READ, PAIRS)
    cos_a, cos_b = _load_pairs(cos + angles, pair, inside, TABLE, PAIRS)
    if TRANSPOSED:
        sin_b, sin_a = _load_pairs(sin + angles, pair, inside, TABLE, PAIRS)
    else:
        sin_a, sin_b = _load_pairs(sin + angles, pair, inside, TABLE, PAIRS)
    first, second = _places(pair, WRITTEN, PAIRS)
    tl.store(target + first, (a * cos_a - b * sin_a * SIGN).to(target.dtype.element_ty), inside)
    tl.store(target + second, (b * cos_b + a * sin_b * SIGN).to(target.dtype.element_ty), inside)

    if PASSED_COLUMNS > 0:
        feature = 2 * PAIRS + tl.arange(0, PASSED_COLUMNS)[None, :]
        passed = (sample < batch) & (feature < SIZE)
        values = tl.load(source + feature, passed).to(tl.float32)
        tl.store(target + feature, values.to(target.dtype.element_ty), passed)


@triton.jit
def _load_pairs(start, pair, inside, LAYOUT: tl.constexpr, PAIRS: tl.constexpr):
    first, second = _places(pair, LAYOUT, PAIRS)
    return tl.load(start + first, inside).to(tl.float32), tl.load(start + second, inside).to(tl.float32)


@triton.jit
def _places(pair, LAYOUT: tl.constexpr, PAIRS: tl.constexpr):
    if LAYOUT == _HALVES:
        first = pair
        second = pair + PAIRS
    elif LAYOUT == _ADJACENT:
        first = 2 * pair
        second = 2 * pair + 1
    else:
        first = pair
        second = pair
    return first, second
