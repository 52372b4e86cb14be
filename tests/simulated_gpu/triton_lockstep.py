"""Makes Triton's interpreter run the programs of a grid side by side, in lockstep.

As it ships, the interpreter runs one program after another, and each takes milliseconds of Python whatever its size.
Here the kernel's source runs once for many programs: every array has one more axis, the last, with an entry for each
program. A block of shape (M, N) is held as (M, N, programs) and a scalar as (programs,). That axis has a length of 1
where all programs have the same value, so NumPy's broadcasting does most of the work, and only the operations that deal
with shapes have to be replaced.

Programs can disagree at an `if` or at the bounds of a loop. What they have stored so far is then undone, and each group
that agrees starts again by itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.simulated_gpu.triton_arithmetic import rounded, widened

_MOST_PROGRAMS_AT_ONCE = 256
_native = interpreter._interpreter  # loads and stores through raw addresses, in C++


class _DisagreementError(Exception):
    def __init__(self, value_by_program: np.ndarray) -> None:
        self.value_by_program = value_by_program


class _LockstepBuilder(InterpreterBuilder):
    program_ids: np.ndarray  # of shape (3, programs)
    overwritten: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # addresses, old values and mask of each store

    def create_get_program_id(self, axis: int) -> TensorHandle:
        return TensorHandle(self.program_ids[axis], tl.int32)

    # ---- Memory ----

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any) -> TensorHandle:
        dtype = pointers.get_element_ty()
        numpy_dtype = interpreter._get_np_dtype(dtype)
        fill = np.zeros(1, numpy_dtype) if other is None else other.data
        return TensorHandle(_native.load(*np.broadcast_arrays(pointers.data, mask.data, fill), numpy_dtype), dtype)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        addresses, new_values, is_stored = np.broadcast_arrays(pointers.data, values.data, mask.data)
        self._remember(addresses, new_values, is_stored)
        _native.store(addresses, new_values, is_stored)

    def create_atomic_rmw(self, operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> TensorHandle:
        # Every program applies its value, even if all have the same one.
        *arrays, _ = np.broadcast_arrays(pointers.data, values.data, mask.data, self.program_ids[0])
        self._remember(*arrays)
        if values.dtype.is_bf16():
            return self._add_bf16_atomically(*arrays)
        handles = [_with_data(*pair) for pair in zip((pointers, values, mask), arrays, strict=True)]
        return super().create_atomic_rmw(operation, *handles, *order)

    def _add_bf16_atomically(self, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> TensorHandle:
        """Rounds after every addition. Each pass adds one of the values that are left for each address."""
        found = np.zeros(values.size, values.dtype)
        remaining = np.flatnonzero(mask)
        while remaining.size:
            targets, firsts = np.unique(addresses.flat[remaining], return_index=True)
            chosen = remaining[firsts]
            everywhere = np.ones(len(chosen), bool)
            found[chosen] = _native.load(targets, everywhere, found[chosen], values.dtype)
            total = self.create_fadd(
                TensorHandle(found[chosen], tl.bfloat16), TensorHandle(values.flat[chosen], tl.bfloat16)
            )
            _native.store(targets, total.data, everywhere)
            remaining = np.delete(remaining, firsts)
        return TensorHandle(found.reshape(values.shape), tl.bfloat16)

    def _remember(self, addresses: np.ndarray, new_values: np.ndarray, mask: np.ndarray) -> None:
        if self.program_ids.shape[1] > 1:
            self.overwritten.append((addresses, _native.load(addresses, mask, new_values, new_values.dtype), mask))

    # ---- Shapes ----

    def create_make_range(self, _: Any, start: int, stop: int) -> TensorHandle:
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[:, None], tl.int32)

    def create_broadcast(self, block: Any, shape: Any) -> TensorHandle:
        return _with_data(block, np.broadcast_to(block.data, (*shape, block.data.shape[-1])))

    def create_splat(self, block_type: Any, scalar: Any) -> TensorHandle:
        numbers = scalar.data.astype(interpreter._get_np_dtype(scalar.dtype), copy=False)
        return self.create_broadcast(_with_data(scalar, numbers), block_type.shape)

    def create_unsplat(self, block: Any) -> TensorHandle:
        return _with_data(block, block.data.reshape(-1))

    def create_reshape(self, block: Any, shape: Any, _: bool) -> TensorHandle:
        return _with_data(block, block.data.reshape(*shape, block.data.shape[-1]))

    def create_trans(self, block: Any, order: Any) -> TensorHandle:
        return _with_data(block, block.data.transpose(*order, len(order)))

    def create_cat(self, first: Any, second: Any) -> TensorHandle:
        return _with_data(first, np.concatenate(np.broadcast_arrays(first.data, second.data)))

    def create_join(self, first: Any, second: Any) -> TensorHandle:
        return _with_data(first, np.stack(np.broadcast_arrays(first.data, second.data), axis=-2))

    def create_split(self, block: Any) -> tuple[TensorHandle, TensorHandle]:
        return _with_data(block, block.data[..., 0, :]), _with_data(block, block.data[..., 1, :])

    def create_dot(self, left: Any, right: Any, total: Any, *_: Any) -> TensorHandle:
        factors = [np.moveaxis(widened(factor).data, -1, 0) for factor in (left, right)]
        product = np.matmul(*factors, dtype=total.data.dtype)
        return _with_data(total, np.moveaxis(product, 0, -1) + total.data)

    def _refuse(self, *_: Any) -> None:
        raise NotImplementedError("The simulated GPU has no histogram, atomic_cas, dot_scaled or tensor descriptors.")

    create_histogram = create_atomic_cas = create_dot_scaled = create_make_tensor_descriptor = _refuse


def run_programs(program: Callable[[], None], grid: tuple[int, int, int]) -> None:
    builder = _interpret_the_language()
    builder.set_grid_dim(*grid)
    all_ids = np.indices(grid, np.int32).reshape(3, -1)
    starts = range(0, all_ids.shape[1], _MOST_PROGRAMS_AT_ONCE)
    groups = [all_ids[:, start : start + _MOST_PROGRAMS_AT_ONCE] for start in starts]
    while groups:
        builder.program_ids = groups.pop(0)
        builder.overwritten = []
        try:
            with np.errstate(all="ignore"):  # a GPU overflows in silence, above all in the lanes that are masked off
                program()
        except _DisagreementError as disagreement:
            for addresses, old_values, mask in reversed(builder.overwritten):
                _native.store(addresses, old_values, mask)
            values = disagreement.value_by_program
            groups += [builder.program_ids[:, values == value] for value in np.unique(values)]


@functools.cache
def _interpret_the_language() -> Any:
    """Points triton.language at the interpreter for good. Triton does so at every call, which is slow."""
    interpreter._patch_lang(eval("lambda: None", {"tl": tl, "core": tl.core}))  # it looks for them in the globals
    interpreter.interpreter_builder.__class__ = _LockstepBuilder
    tl.tensor.__index__ = lambda scalar: int(_agreed(scalar.handle.data))
    tl.tensor.__bool__ = lambda value: value.numel.value > 1 or bool(_agreed(value.handle.data != 0))
    tl.tensor.T = property(lambda block: tl.trans(block))
    tl.reduce = tl.core.reduce = _reduce
    tl.associative_scan = tl.core.associative_scan = _scan
    return interpreter.interpreter_builder


def _agreed(value_by_program: np.ndarray) -> Any:
    value_by_program = value_by_program.reshape(-1)
    if (value_by_program != value_by_program[0]).any():
        raise _DisagreementError(value_by_program)
    return value_by_program[0]


def _with_data(handle: TensorHandle, data: np.ndarray) -> TensorHandle:
    return TensorHandle(data, handle.dtype.scalar)


def _as_tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    shape = list(data.shape[:-1])
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, shape) if shape else dtype)


def _part(block: tl.tensor, axis: int, places: slice) -> tl.tensor:
    return _as_tensor(block.handle.data[(slice(None),) * axis + (places,)], block.dtype)


def _combined(combine: Any, lefts: list[tl.tensor], rights: list[tl.tensor]) -> list[tl.tensor]:
    results = combine(*lefts, *rights)
    return [results] if isinstance(results, tl.tensor) else list(results)


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    is_single = isinstance(input, tl.tensor)
    blocks = [input] if is_single else list(input)
    shape = blocks[0].handle.data.shape[:-1]
    axis = getattr(axis, "value", axis)  # it may be a constexpr
    if axis is None:
        final_shape = [1] * len(shape) if keep_dims else []
        blocks = [_as_tensor(each.handle.data.reshape(np.prod(shape), -1), each.dtype) for each in blocks]
        axis = 0
    else:
        axis %= len(shape)
        final_shape = [*shape[:axis], *([1] if keep_dims else []), *shape[axis + 1 :]]

    standard = tl.standard
    in_numpy = {standard._sum_combine: np.add, standard._elementwise_max: np.fmax, standard._elementwise_min: np.fmin}
    if combine_fn in in_numpy:
        (block,) = blocks
        numbers = in_numpy[combine_fn].reduce(widened(block.handle).data, axis, keepdims=True)
        blocks = [_as_tensor(rounded(numbers, block.dtype).data, block.dtype)]
    # Any other function combines neighbours until one is left. The sizes of a block are powers of two.
    while blocks[0].handle.data.shape[axis] > 1:
        evens = [_part(block, axis, slice(0, None, 2)) for block in blocks]
        odds = [_part(block, axis, slice(1, None, 2)) for block in blocks]
        blocks = _combined(combine_fn, evens, odds)

    results = tuple(_as_tensor(block.handle.data.reshape(*final_shape, -1), block.dtype) for block in blocks)
    return results[0] if is_single else results


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    """Each round combines every element with the one `distance` before it, and doubles that distance."""
    is_single = isinstance(input, tl.tensor)
    blocks = [input] if is_single else list(input)
    axis = getattr(axis, "value", axis) % len(blocks[0].shape)
    direction = slice(None, None, -1 if reverse else 1)
    blocks = [_part(block, axis, direction) for block in blocks]
    length = blocks[0].handle.data.shape[axis]
    places = np.arange(length).reshape(-1, *[1] * (len(blocks[0].shape) - axis))
    distance = 1
    while distance < length:
        earlier = [_as_tensor(np.roll(block.handle.data, distance, axis), block.dtype) for block in blocks]
        combined = _combined(combine_fn, earlier, blocks)
        blocks = [
            _as_tensor(np.where(places >= distance, new.handle.data, old.handle.data), old.dtype)
            for new, old in zip(combined, blocks, strict=True)
        ]
        distance *= 2
    results = tuple(_part(block, axis, direction) for block in blocks)
    return results[0] if is_single else results
