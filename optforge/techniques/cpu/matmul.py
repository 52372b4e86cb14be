"""Sends the CPU's matmuls and convolutions down their fastest path.

Without native half precision, half operands are widened to fp32 and the result is rounded back, which is the arithmetic
that tensor cores do. On AMD CPUs fp32 matmuls go to oneDNN: all of them with AVX-512, which MKL leaves unused there,
and otherwise those as wide as a vocabulary, which MKL runs at half its rate.

The CPU kernels of those few operators are replaced in the dispatcher. Unlike a dispatch mode, that costs other
operators nothing, and it reaches backward, recomputation and the calls that Inductor makes.
"""

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from optforge.kernels.cpu.training import ATTENTION, OPERATORS
from optforge.runtime import private
from optforge.runtime.devices import cpu_info
from optforge.runtime.world import tracing_alone
from optforge.techniques.cpu.heap import use_huge_pages
from optforge.techniques.huggingface import is_transposed_linear
from optforge.techniques.patches import Patches, forward_of
from optforge.tracing.operators import Op

_MATMULS = ("mm", "mm.out", "addmm", "addmm.out")
_IN_PLACE = "addmm_"
_ONLY_WIDENED = (
    *("bmm", "bmm.out", "baddbmm", "convolution", "convolution_backward"),
    *(ATTENTION, f"{ATTENTION}_backward", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"),
)
_SMALLEST_FOR_ONEDNN = 2**22  # multiply-adds; below this its set-up costs more than it saves
_WIDE = 2**14  # columns
_DEEP = 256  # terms in each sum; with fewer, adding oneDNN's product to a matrix costs more than oneDNN saves


def speed_up_cpu_matmuls(compute: torch.dtype, patches: Patches) -> list[str]:
    """Returns the names of the paths in use."""
    widened = compute if compute != torch.float32 and not private.cpu_has_native(compute) else None
    onednn = onednn_is_faster() and (compute == torch.float32 or widened is not None)
    if not (widened or onednn):
        return []
    _Kernels.install((*_MATMULS, _IN_PLACE, *(_ONLY_WIDENED if widened else ())), patches)
    patches.scopes.append(lambda: _Kernels.using(widened=widened, onednn=onednn))
    return [name for name, used in (("widened_matmul", widened), ("onednn_matmul", onednn)) if used]


def use_training_kernels(patches: Patches, on_use: Callable[[], None]) -> None:
    """Those of training_kernels.py, for the calls that they suit."""
    _Kernels.install(tuple(OPERATORS), patches)
    patches.scopes.append(lambda: _Kernels.using(on_own_kernel=on_use))


def pack_weights(model: nn.Module, rows: int, patches: Patches) -> bool:
    """For decoding, where reading the weights bounds the speed: keep a copy in the layout that oneDNN reads fastest."""
    if not torch.backends.mkldnn.is_available():
        return False
    packed = {}
    for module in model.modules():
        transposed = is_transposed_linear(module)
        if isinstance(module, nn.Linear) or transposed:
            weight = cast(Tensor, module.weight).detach()
            weight = weight.t() if transposed else weight
            native = weight.dtype == torch.float32 or private.cpu_has_native(weight.dtype)
            stored = weight.contiguous() if native else weight.float().contiguous()
            # With AVX-512 the layout for two rows is the faster even for one.
            packed[_identity(weight.t())] = layout = private.onednn_pack(stored, max(rows, 1 + _has_avx512()))
            use_huge_pages(*private.onednn_extent(layout))
            if native and (transposed or type(module) is nn.Linear):
                _call_directly(module, layout, patches)
    _Kernels.install(_MATMULS, patches)
    patches.scopes.append(lambda: _Kernels.using(packed=packed))
    return bool(packed)


def _call_directly(module: nn.Module, packed: Tensor, patches: Patches) -> None:
    """Skips the way through addmm. The weights flush the caches, so between two layers even that much Python counts."""
    plain, bias, dtype = forward_of(module), cast(Tensor | None, module.bias), packed.dtype

    def forward(self: nn.Module, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or inputs.dtype != dtype:
            return plain(self, inputs)
        return private.onednn_linear(inputs, packed, bias)

    patches.set_forward(module, forward)


def _identity(matrix: Tensor) -> tuple[Any, ...]:
    return matrix.data_ptr(), matrix.shape, matrix.stride()


def onednn_is_faster() -> bool:
    return torch.backends.mkldnn.is_available() and cpu_info("vendor_id") == "AuthenticAMD"


def addmm_needs_scratch() -> bool:
    """Whether an fp32 `addmm_` now goes to oneDNN, which first makes the full product. MKL adds it in place."""
    return _Kernels.onednn and _has_avx512()


@functools.cache
def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


class _Kernels:
    """The replaced kernels are shared by the process, and act as the originals outside `using`."""

    widened: torch.dtype | None = None
    onednn = False
    packed: ClassVar[dict[tuple[Any, ...], Tensor]] = {}
    on_own_kernel: ClassVar[Callable[[], None] | None] = None
    _users: ClassVar[Counter[str]] = Counter()  # of each operator
    _libraries: ClassVar[dict[str, torch.library.Library]] = {}

    @classmethod
    def install(cls, operators: tuple[str, ...], patches: Patches) -> None:
        """When a run closes, each operator that no living run has asked for is torch's own again."""
        if tracing_alone.get():  # a trace multiplies nothing, and other threads would meet the kernels
            return
        for name in set(operators) - set(cls._libraries):
            kernel = _replacement(name, torch.library.get_kernel(f"aten::{name}", "CPU"))
            cls._libraries[name] = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
                cls._libraries[name].impl(name, kernel, "CPU", with_keyset=True)
        cls._users.update(operators)
        # The garbage collector may run inside one of these very kernels, so a dropped run only gives up its claim.
        release = weakref.finalize(patches, cls._users.subtract, operators)
        patches.callback(cls._uninstall_unused)
        patches.callback(release)

    @classmethod
    def _uninstall_unused(cls) -> None:
        for name in [name for name in cls._libraries if not cls._users[name]]:
            private.unregister(cls._libraries.pop(name))

    @classmethod
    @contextmanager
    def using(cls, **settings: Any) -> Iterator[None]:
        with ExitStack() as restore:
            for name, value in () if tracing_alone.get() else settings.items():
                restore.callback(setattr, cls, name, getattr(cls, name))
                setattr(cls, name, value)
            yield


def _replacement(name: str, original: Any) -> Callable[..., Any]:
    if name == _IN_PLACE:
        return functools.partial(_add_product_in_place, original)
    functional = getattr(torch.ops.aten, name.removesuffix(".out")).default
    widens = name in _MATMULS + _ONLY_WIDENED

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        half = _Kernels.widened if widens else None
        own = OPERATORS.get(name)
        if own and _Kernels.on_own_kernel and (result := own(*args, **kwargs)) is not None:
            _Kernels.on_own_kernel()
            return result
        if _Kernels.packed and name in _MATMULS and _is_linear(args, kwargs):
            weight = _Kernels.packed.get(_identity(args[-1]))
            if weight is not None:
                bias = args[0].to(weight.dtype) if len(args) == 3 else None
                result = private.onednn_linear(args[-2].to(weight.dtype), weight, bias)
                return _deliver(result.to(args[-2].dtype), kwargs.get("out"))
        if args[0].dtype == half:
            out = kwargs.pop("out", None)
            wide = functional(*(_cast(arg, half, torch.float32) for arg in args), **_cast(kwargs, half, torch.float32))
            if out is not None:
                return _deliver(wide, out)
            if name == ATTENTION:
                return wide[0].to(half), wide[1]  # the log-sum-exp is always fp32
            return _cast(wide, torch.float32, half)
        if _Kernels.onednn and name in _MATMULS and _suits_onednn(args, kwargs):
            result = private.onednn_linear(_row_major(args[-2]), args[-1].t(), args[0] if len(args) == 3 else None)
            return _deliver(result, kwargs.get("out"))
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _add_product_in_place(
    original: Any, keys: Any, total: Tensor, left: Tensor, right: Tensor, **factors: Any
) -> Tensor:
    if total.dtype == left.dtype == right.dtype == _Kernels.widened:
        return total.copy_(total.float().addmm_(left.float(), right.float(), **factors))
    is_deep = left.ndim == 2 and left.shape[1] >= _DEEP
    if _Kernels.onednn and is_deep and total.dtype == left.dtype and _suits_onednn((left, right), factors):
        return total.add_(torch.mm(left, right))
    return original.call_boxed(keys, total, left, right, **factors)


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.resize_(result.shape).copy_(result)


def _is_linear(args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this mm or addmm is valid, and is what a linear layer does. The original kernel words any error."""
    left, right = args[-2:]
    return (
        left.ndim == right.ndim == 2
        and left.shape[1] == right.shape[0]
        and all(arg.dtype == left.dtype for arg in args)
        and (len(args) == 2 or (args[0].shape == right.shape[1:] and args[0].is_contiguous()))
        and kwargs.get("alpha", 1) == kwargs.get("beta", 1) == 1
    )


def _suits_onednn(args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> bool:
    left, right = args[-2:]
    if left.dtype != torch.float32 or not _is_linear(args, kwargs):
        return False
    return _is_large(left.numel(), right.shape[1]) and (right.is_contiguous() or right.t().is_contiguous())


def _is_large(left_elements: int, columns: int) -> bool:
    return (_has_avx512() or columns >= _WIDE) and left_elements * columns >= _SMALLEST_FOR_ONEDNN


def scratch_of_onednn(op: Op) -> int:
    """The bytes of `_row_major`'s copy, which a trace does not see."""
    if op.base not in _MATMULS:
        return 0
    left, right = op.inputs[-2:]
    return 4 * left.numel if left.strides[-1] != 1 and _is_large(left.numel, right.shape[1]) else 0


def _row_major(matrix: Tensor) -> Tensor:
    if matrix.is_contiguous() or not matrix.t().is_contiguous():
        return matrix.contiguous()
    # torch transposes a matrix on one thread, but changes the layout of an image with a parallel, vectorised kernel.
    rows, columns = matrix.shape
    image = matrix.t().view(1, columns, rows, 1).contiguous(memory_format=torch.channels_last)
    return image.as_strided((rows, columns), (columns, 1))


def _cast(value: Any, source: Any, target: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_cast(item, source, target) for item in value)
    if isinstance(value, dict):
        return {key: _cast(item, source, target) for key, item in value.items()}
    return value.to(target) if isinstance(value, Tensor) and value.dtype == source else value
