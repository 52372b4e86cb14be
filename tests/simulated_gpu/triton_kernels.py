"""Launches of Triton kernels, Inductor's among them. Triton's interpreter computes their values.

The interpreter runs a kernel's Python source on NumPy arrays, and loads and stores through raw addresses. Device memory
is host memory here, so it works on the CUDA tensors in place. No kernel is compiled, and no race can show.
triton_arithmetic.py mends the interpreter's values, and triton_lockstep.py and triton_types.py make it quick.
"""

import functools
import inspect
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.simulated_gpu import graphs, log, operators, triton_arithmetic, triton_lockstep, triton_types, values
from tests.simulated_gpu.host import hide_from_dynamo, unseen

_MAX_GRID_YZ = 65535


def install() -> None:
    triton_arithmetic.install()
    triton_types.install()
    hide_from_dynamo(_launch)
    interpreter.InterpretedFunction.run = _launch
    interpreter.InterpretedFunction.__call__ = _call_from_kernel


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """Takes the place of `kernel[grid](...)`."""
    if warmup:
        return
    signature = _signature(kernel)
    # The other keywords, such as num_warps, are for the compiler.
    bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    sizes = tuple(grid(arguments) if callable(grid) else grid)
    sizes += (1,) * (3 - len(sizes))
    if max(sizes[1:]) > _MAX_GRID_YZ:
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument. The grid {sizes} is too large.")

    with unseen():
        converted = {name: _as_in_kernel(signature.parameters[name], value) for name, value in arguments.items()}
        if 0 in sizes:
            return
        operators.hand_over_log()
        log.report(kernel.fn, (), arguments, None, [f"kernel {kernel.fn.__name__}"])
        if values.are_computed and not operators.is_inside_operator():
            program = functools.partial(kernel.rewrite(), **converted)
            graphs.run_or_record(functools.partial(triton_lockstep.run_programs, program, sizes))


@functools.cache
def _signature(kernel: Any) -> inspect.Signature:
    return inspect.signature(kernel.fn)


def _as_in_kernel(parameter: inspect.Parameter, value: Any) -> Any:
    """A tensor becomes a bare address, and a number gets the type that a compiled kernel would give it."""
    annotation = str(parameter.annotation)
    if "constexpr" in annotation:
        return value
    if isinstance(value, torch.Tensor) and not value.is_cuda and value.numel() and not value.is_pinned():
        raise ValueError(f"Pointer argument {parameter.name} cannot be accessed from Triton (cpu tensor?)")
    if isinstance(value, float):
        dtype = tl.float64 if "64" in annotation else tl.float32
        return tl.tensor(triton_arithmetic.rounded(np.array([value]), dtype), dtype)
    return interpreter._implicit_cvt(value)


def _call_from_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function.rewrite()(*args, **kwargs)
