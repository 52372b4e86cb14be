"""Launches of Triton kernels, Inductor's among them. Triton's interpreter computes their values.

The interpreter runs a kernel's Python source on NumPy arrays, one program of the grid after another, and loads and
stores through raw addresses. Device memory is host memory here, so it works on the CUDA tensors in place. A program
takes about a millisecond whatever its size, so keep grids small. No kernel is compiled, and no race can show.
"""

import functools
import importlib.abc
import importlib.machinery
import inspect
import itertools
import sys
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.simulated_gpu import graphs, log, operators, triton_arithmetic, values
from tests.simulated_gpu.host import hide_from_dynamo

_MAX_GRID_YZ = 65535
_INDUCTOR_LAUNCHER = "torch._inductor.runtime.triton_heuristics"


def install() -> None:
    triton_arithmetic.install()
    hide_from_dynamo(_launch)
    interpreter.InterpretedFunction.run = _launch
    interpreter.InterpretedFunction.__call__ = _call_from_kernel
    sys.meta_path.insert(0, _WhenInductorLoads())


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

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        converted = {name: _as_in_kernel(signature.parameters[name], value) for name, value in arguments.items()}
        if 0 in sizes:
            return
        operators.hand_over_log()
        log.report(kernel.fn, (), arguments, None, [f"kernel {kernel.fn.__name__}"])
        if values.are_computed and not operators.is_inside_operator():
            graphs.run_or_record(functools.partial(_run_programs, kernel, sizes, converted))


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


def _run_programs(kernel: Any, grid: tuple[int, int, int], arguments: dict[str, Any]) -> None:
    _interpret_the_language()
    program = kernel.rewrite()
    builder = interpreter.interpreter_builder
    builder.set_grid_dim(*grid)
    with np.errstate(all="ignore"):  # a GPU overflows in silence, above all in the lanes that are masked off
        for program_ids in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program_ids)
            program(**arguments)


def _call_from_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function.rewrite()(*args, **kwargs)


@functools.cache
def _interpret_the_language() -> None:
    """Points triton.language at the interpreter for good. Triton does so at every call, which is slow."""
    sees_the_language = eval("lambda: None", {"tl": tl, "core": tl.core})
    interpreter._patch_lang(sees_the_language)


class _WhenInductorLoads(importlib.abc.MetaPathFinder):
    """Inductor takes seconds to import, so it is adjusted only once a program has asked for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _INDUCTOR_LAUNCHER:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_adjust(module: ModuleType) -> None:
            execute(module)
            _launch_in_large_blocks(module.CachingAutotuner)

        spec.loader.exec_module = execute_and_adjust
        return spec


def _launch_in_large_blocks(autotuner: Any) -> None:
    """Inductor's kernels are right for any block size, and a few large programs are the quickest to interpret."""
    launch = autotuner.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = kernel.configs[0].kwargs
        extents = kernel.size_hints or {}
        if "XBLOCK" in blocks and "x" in extents and set(blocks) <= {"XBLOCK", "R0_BLOCK"}:
            blocks["XBLOCK"] = max(1, min(4096, extents["x"], 2**18 // extents.get("r0_", 1)))
            if "R0_BLOCK" in blocks:
                blocks["R0_BLOCK"] = min(4096, extents["r0_"])
        return launch(kernel, *args, **kwargs)

    autotuner.run = run
