"""fusion.cpu_matmul: sends the CPU's matmuls, convolutions and attention down their fastest path.

A call takes the first of these paths that is switched on and suits it, and otherwise torch's own kernel:

1. optforge's own kernel for attention or GELU, from kernels/cpu/training.py.
2. A prepacked weight, for decoding. See prepacked.py.
3. Widening. A CPU without native half precision multiplies bf16 many times slower than fp32. So the operands are
   widened to fp32 and the result is rounded back, which is the arithmetic that tensor cores do.
4. oneDNN in place of MKL, on AMD's CPUs. See onednn.py.

The CPU kernels of those few operators are replaced in torch's dispatcher. Unlike a dispatch mode, that costs other
operators nothing, and it reaches the backward pass, recomputation and the calls that Inductor makes. The replacements
are shared by the whole process, so they act as the originals except while a model that asked for them is running.
"""

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optforge.kernels.cpu.training import ATTENTION, OPERATORS
from optforge.runtime import private
from optforge.runtime.world import tracing_alone
from optforge.techniques.cpu import onednn
from optforge.techniques.patches import Patches

_MATMULS = ("mm", "mm.out", "addmm", "addmm.out")
_ADDMM_IN_PLACE = "addmm_"
_ONLY_WIDENED = (
    "bmm",
    "bmm.out",
    "baddbmm",
    "convolution",
    "convolution_backward",
    ATTENTION,
    f"{ATTENTION}_backward",
    "mkldnn_rnn_layer",
    "mkldnn_rnn_layer_backward",
)
# With fewer terms in each sum, adding oneDNN's product to a matrix costs more than oneDNN saves.
_FEWEST_TERMS_FOR_ADDMM_IN_PLACE = 256


@dataclass
class _Paths:
    """The paths that are switched on for the model that is running."""

    on_own_kernel: Callable[[], None] | None = None  # If it is set, path 1 is on, and each use of it calls this.
    prepacked: dict[Hashable, Tensor] = field(default_factory=dict)  # By the `operand_key` of the plain weight.
    widened: torch.dtype | None = None
    onednn: bool = False


_paths = _Paths()
_libraries: dict[str, torch.library.Library] = {}  # For each operator that is replaced, what holds its replacement.
_users: Counter[str] = Counter()  # For each operator, how many open runs have asked for it.


def speed_up_cpu_matmuls(compute: torch.dtype, patches: Patches) -> list[str]:
    """Switches on widening and oneDNN where they pay on this CPU. Returns their names for `run.applied`."""
    widens = compute != torch.float32 and not private.cpu_has_native(compute)
    uses_onednn = onednn.is_faster() and (compute == torch.float32 or widens)
    names = []
    operators = [*_MATMULS, _ADDMM_IN_PLACE]
    if widens:
        names.append("widened_matmul")
        operators += _ONLY_WIDENED
    if uses_onednn:
        names.append("onednn_matmul")
    if names:
        _install(tuple(operators), patches)
        patches.scopes.append(lambda: _using(widened=compute if widens else None, onednn=uses_onednn))
    return names


def use_training_kernels(patches: Patches, on_use: Callable[[], None]) -> None:
    """Switches on the kernels of kernels/cpu/training.py. Each call that one of them takes also calls `on_use`."""
    _install(tuple(OPERATORS), patches)
    patches.scopes.append(lambda: _using(on_own_kernel=on_use))


def use_prepacked_weights(prepacked: dict[Hashable, Tensor], patches: Patches) -> None:
    """Makes a matmul use the prepacked copy of its right operand, if `prepacked` has one under its `operand_key`."""
    _install(_MATMULS, patches)
    patches.scopes.append(lambda: _using(prepacked=prepacked))


def operand_key(matrix: Tensor) -> Hashable:
    """Identifies a view of a weight. Each call of a layer makes a new tensor object for the same view."""
    return matrix.data_ptr(), matrix.shape, matrix.stride()


def addmm_needs_scratch(fusions: list[str]) -> bool:
    """Whether an fp32 `addmm_` goes to oneDNN under these fusions, which first makes the full product.

    MKL adds it in place. This asks the fusions and not `_paths`, so that a trace takes the same way as the real step.
    """
    return "onednn_matmul" in fusions and onednn.has_avx512()


def _install(operators: tuple[str, ...], patches: Patches) -> None:
    """Replaces these operators' kernels. When `patches` is closed, those that no other run needs are torch's again."""
    if tracing_alone.get():  # A trace multiplies nothing, and other threads would meet the replacements.
        return
    for name in operators:
        if name in _libraries:
            continue
        original = torch.library.get_kernel(f"aten::{name}", "CPU")
        _libraries[name] = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being overridden.
            _libraries[name].impl(name, _replacement(name, original), "CPU", with_keyset=True)
    _users.update(operators)

    # A run that is dropped without being closed only gives up its claim. The garbage collector may run inside one of
    # these very kernels, where uninstalling it is not safe.
    give_up_claim = weakref.finalize(patches, _users.subtract, operators)
    patches.callback(_uninstall_unused)
    patches.callback(give_up_claim)


def _uninstall_unused() -> None:
    for name in list(_libraries):
        if not _users[name]:
            private.unregister(_libraries.pop(name))


@contextmanager
def _using(**settings: Any) -> Iterator[None]:
    """Sets these fields of `_paths` while its body runs."""
    with Patches() as patches:
        if not tracing_alone.get():
            for name, value in settings.items():
                patches.set_attribute(_paths, name, value)
        yield


def _replacement(name: str, original: Any) -> Callable[..., Any]:
    """Returns the CPU kernel for the ATen operator `name`. Its first argument is the dispatcher's set of keys."""
    if name == _ADDMM_IN_PLACE:
        return functools.partial(_addmm_in_place, original)
    functional = getattr(torch.ops.aten, name.removesuffix(".out")).default
    is_matmul = name in _MATMULS
    can_be_widened = is_matmul or name in _ONLY_WIDENED

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _paths.on_own_kernel is not None and name in OPERATORS:
            result = OPERATORS[name](*args, **kwargs)
            if result is not None:
                _paths.on_own_kernel()
                return result
        if _paths.prepacked and is_matmul and onednn.is_linear(args, kwargs):
            weight = _paths.prepacked.get(operand_key(args[-1]))
            if weight is not None:
                return _deliver(_multiply_by_prepacked(args, weight), kwargs.get("out"))
        if can_be_widened and args[0].dtype == _paths.widened:
            return _run_widened(name, functional, args, kwargs)
        if _paths.onednn and is_matmul and onednn.suits(args, kwargs):
            return _deliver(onednn.multiply(args), kwargs.get("out"))
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _multiply_by_prepacked(args: tuple[Tensor, ...], weight: Tensor) -> Tensor:
    """The prepacked weight is in fp32 if the CPU lacks the model's dtype, so the other operands follow it."""
    left = args[-2]
    bias = onednn.bias_in(args)
    if bias is not None:
        bias = bias.to(weight.dtype)
    return private.onednn_linear(left.to(weight.dtype), weight, bias).to(left.dtype)


def _run_widened(name: str, functional: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the operator again in fp32, where it may take oneDNN's path, and rounds its result back."""
    half = args[0].dtype
    out = kwargs.pop("out", None)
    result = functional(*_cast(args, half, torch.float32), **_cast(kwargs, half, torch.float32))
    if out is not None:
        return _deliver(result, out)
    if name == ATTENTION:
        output, log_sum_exp = result
        return output.to(half), log_sum_exp  # The log-sum-exp is fp32 for inputs of any dtype.
    return _cast(result, torch.float32, half)


def _addmm_in_place(original: Any, keys: Any, total: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    if total.dtype == left.dtype == right.dtype == _paths.widened:
        return total.copy_(total.float().addmm_(left.float(), right.float(), **factors))
    has_long_sums = left.ndim == 2 and left.shape[1] >= _FEWEST_TERMS_FOR_ADDMM_IN_PLACE
    if _paths.onednn and has_long_sums and total.dtype == left.dtype and onednn.suits((left, right), factors):
        return total.add_(torch.mm(left, right))
    return original.call_boxed(keys, total, left, right, **factors)


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Returns `result`, or `out` with its values if the caller has passed one."""
    if out is None:
        return result
    return out.resize_(result.shape).copy_(result)


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    """Casts the tensors in `value` that have the dtype `source`."""
    if isinstance(value, tuple):
        return tuple(_cast(item, source, target) for item in value)
    if isinstance(value, dict):
        return {key: _cast(item, source, target) for key, item in value.items()}
    if isinstance(value, Tensor) and value.dtype == source:
        return value.to(target)
    return value
