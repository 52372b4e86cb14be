"""Mends the arithmetic of Triton's interpreter.

NumPy has no bf16 and no fp8, so the interpreter holds them as integers. As it ships, it then adds and multiplies those
integers, and gives wrong values with no error. Here each such operation widens its operands to fp32 and rounds its
result back, as a GPU does. The interpreter also lacks libdevice.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# By Triton's name for the type. The first dtype is the type itself, and the second holds its bits.
_HELD_AS_BITS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_LIBDEVICE_AS_IN_TORCH = [
    *("abs", "ceil", "copysign", "floor", "fmod", "isinf", "isnan", "signbit", "trunc"),
    *("exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "pow", "rsqrt", "sqrt"),
    *("atan", "cos", "erf", "erfc", "sin", "tan", "tanh"),
]
_LIBDEVICE_RENAMED = {"div_rn": torch.div, "nearbyint": torch.round, "rint": torch.round, "sqrt_rn": torch.sqrt}


def install() -> None:
    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(InterpreterBuilder, name, _in_fp32(getattr(InterpreterBuilder, name)))
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.get_bf16 = lambda _, number: rounded(np.array([number]), tl.bfloat16)
    InterpreterBuilder.create_assert = _assert

    functions = {name: getattr(torch, name) for name in _LIBDEVICE_AS_IN_TORCH} | _LIBDEVICE_RENAMED
    for name, function in functions.items():
        setattr(libdevice, name, _from_torch(function))
        setattr(cuda_libdevice, name, _from_torch(function))


def rounded(numbers: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    if dtype.name not in _HELD_AS_BITS:
        return TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)
    narrow_dtype, bits_dtype = _HELD_AS_BITS[dtype.name]
    wide = torch.from_numpy(np.array(numbers, np.float32))
    if dtype.is_fp8():  # a GPU saturates as it converts to fp8
        wide = wide.clamp(torch.finfo(narrow_dtype).min, torch.finfo(narrow_dtype).max)
    return TensorHandle(wide.to(narrow_dtype).view(bits_dtype).numpy(), dtype)


def _is_held_as_bits(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _HELD_AS_BITS


def widened(value: Any) -> Any:
    if not _is_held_as_bits(value):
        return value
    narrow_dtype, _ = _HELD_AS_BITS[value.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(np.array(value.data)).view(narrow_dtype).float().numpy(), tl.float32)


def _in_fp32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def mended(builder: Any, first: TensorHandle, *others: Any) -> TensorHandle:
        if not _is_held_as_bits(first):
            return operation(builder, first, *others)
        result = operation(builder, widened(first), *map(widened, others))
        is_comparison = result.data.dtype == bool
        return result if is_comparison else rounded(result.data, first.dtype.scalar)

    return mended


def _cast(_: Any, value: TensorHandle, dtype: tl.dtype, *rounding: Any) -> TensorHandle:
    return rounded(widened(value).data, dtype.scalar)


def _assert(_: Any, condition: TensorHandle, message: str) -> None:
    if not condition:
        raise RuntimeError(f"CUDA error: device-side assert triggered: {message}")


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    def elementwise(*operands: Any) -> tl.tensor:
        operands = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        result = function(*(torch.from_numpy(np.array(widened(operand.handle).data)) for operand in operands)).numpy()
        dtype = tl.int1 if result.dtype == bool else operands[0].dtype
        shape = list(result.shape[:-1])  # the last axis is that of the programs
        return tl.tensor(rounded(result, dtype), tl.block_type(dtype, shape) if shape else dtype)

    return elementwise
