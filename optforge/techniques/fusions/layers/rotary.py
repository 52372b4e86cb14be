"""fusion.rotary: the function with which attention applies rotary positions runs as kernels/rotary.py.

In `transformers` that function is no layer. It is a global of each family's file, which the attention's forward method
calls as `apply(query, key, cos, sin)`, `apply(x, cos, sin)` or `apply(query, key, freqs_cis)`, where the last is the
complex table `cos + i sin`. So for as long as that method runs, the global is replaced by a `_FusedRotary`. At any
other time, and so for any other model, it is the family's own.

The parity check runs once for each *signature* of a call: its dtypes, its head size and its further arguments. It tries
every form that the kernel knows, with tables of random numbers.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.kernels import private
from optforge.kernels.formats import ADJACENT, HALVES, SHARED
from optforge.kernels.rotary import RotaryForm, plain_rotation, rotate
from optforge.techniques.fusions.layers import parity
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import Transformed

_BATCH = 2
_LENGTH = 5
_HEADS = (3, 7)  # all four sizes differ, so that no wrong layout broadcasts by chance


class _Signature(NamedTuple):
    count: int  # type: ignore[assignment]  # of the tensors that are turned
    ndim: int
    size: int
    dtype: torch.dtype
    table_ndim: int
    table_width: int
    table_dtype: torch.dtype
    is_complex: bool  # whether it gets the two tables as one
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


class _Rotation(NamedTuple):
    """What a function was found to compute."""

    form: RotaryForm
    heads_first: bool  # (batch, heads, length, size), and not (batch, length, heads, size)
    dtype: torch.dtype  # of its results


def fuse_rotary(target: Transformed) -> None:
    forwards: dict[Forward, Forward] = {}  # compiled blocks share their code only if they share a function
    for module in target.model.modules():
        namespace, functions = _rotary_functions(type(module))
        fused = {}
        for name, function in functions.items():
            if _has_known_form(function):
                fused[name] = _FusedRotary(function, name, target.note_not_fused)
            else:
                target.note_not_fused("rotary", _unknown_form(name))
        if not fused:
            continue
        plain = forward_of(module)
        if plain not in forwards:
            forwards[plain] = _with_replaced_globals(plain, namespace, fused)
        target.patches.set_forward(module, forwards[plain])
        target.note_fusion("rotary")


def _unknown_form(name: str) -> str:
    return f"{name} turns the heads in a way that the kernel does not know"


def _rotary_functions(kind: type[nn.Module]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The globals of a class's forward method, and those among them that it names and that take tables."""
    forward = inspect.unwrap(kind.forward)
    if not inspect.isfunction(forward):
        return {}, {}
    found = {}
    for name in forward.__code__.co_names:
        value = forward.__globals__.get(name)
        # With the `kernels` package installed, transformers wraps the function in a module.
        function = value.forward if isinstance(value, nn.Module) else value
        function = getattr(function, "__func__", function)
        if not inspect.isfunction(function):
            continue
        parameters = set(inspect.signature(function).parameters)
        takes_tables = {"cos", "sin"} <= parameters or "freqs_cis" in parameters
        if takes_tables and parity.only_computes(function):
            found[name] = value
    return forward.__globals__, found


def _with_replaced_globals(plain: Forward, namespace: dict[str, Any], fused: dict[str, "_FusedRotary"]) -> Forward:
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(module, *args, **kwargs)
        replaced = {name: each for name, each in fused.items() if namespace.get(name) is each.original}
        namespace.update(replaced)
        try:
            return plain(module, *args, **kwargs)
        finally:
            for name, each in replaced.items():
                namespace[name] = each.original

    return forward


class _FusedRotary:
    def __init__(self, original: Callable[..., Any], name: str, note_not_fused: Callable[[str, str], None]) -> None:
        self.original = original
        self.name = name
        self.note_not_fused = note_not_fused

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = list(itertools.takewhile(torch.is_tensor, args))
        further = args[len(tensors) :]
        is_complex = bool(tensors) and tensors[-1].is_complex()
        if is_complex:
            tensors[-1:] = tensors[-1].real, tensors[-1].imag
        if len(tensors) not in (3, 4) or not parity.takes_kernels(*tensors):
            return self.original(*args, **kwargs)
        *heads, cos, sin = tensors
        signature = _signature_of(heads, cos, sin, is_complex, further, kwargs)
        rotation = signature and _parity_check(self.original, signature)
        turned = rotation and _turn(heads, cos, sin, rotation, rotate)
        if turned is None:
            self.note_not_fused("rotary", _unknown_form(self.name))
            return self.original(*args, **kwargs)
        return turned[0] if len(turned) == 1 else tuple(turned)


def _signature_of(
    heads: list[Tensor], cos: Tensor, sin: Tensor, is_complex: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Signature | None:
    """None for a call that no form of the kernel could serve."""
    first = heads[0]
    if len({(each.ndim, each.shape[-1:], each.dtype) for each in heads}) > 1 or first.ndim not in (3, 4):
        return None
    if cos.shape != sin.shape or cos.dtype != sin.dtype or cos.ndim not in range(2, first.ndim):
        return None
    if cos.requires_grad or sin.requires_grad:
        return None
    if not all(value is None or isinstance(value, int) for value in (*args, *kwargs.values())):
        return None
    of_heads = len(heads), first.ndim, first.shape[-1], first.dtype
    return _Signature(*of_heads, cos.ndim, cos.shape[-1], cos.dtype, is_complex, args, tuple(kwargs.items()))


def _turn(
    heads: list[Tensor], cos: Tensor, sin: Tensor, rotation: _Rotation, kernel: Callable[..., list[Tensor]]
) -> list[Tensor] | None:
    """Views the tensors as the kernel takes them, and the results as the model does. None if the shapes do not fit."""
    has_batch = heads[0].ndim == 4
    if not has_batch:
        heads = [each[None] for each in heads]
    if not rotation.heads_first:
        heads = [each.transpose(1, 2) for each in heads]
    if cos.ndim == 2:
        cos = cos[None]
        sin = sin[None]
    batch, _, length, _ = heads[0].shape
    if len(cos) not in (1, batch) or cos.shape[1] != length or heads[-1].shape[::2] != (batch, length):
        return None
    turned = kernel(heads, cos, sin, rotation.form, rotation.dtype)
    if not rotation.heads_first:
        turned = [each.transpose(1, 2) for each in turned]
    return turned if has_batch else [each[0] for each in turned]


def _has_known_form(function: Callable[..., Any]) -> bool:
    """Whether some usual call of it passes the parity check."""
    for is_complex, count, ndim, width in itertools.product((False, True), (2, 1), (4, 3), (8, 4)):
        signature = _Signature(count, ndim, 8, torch.float32, ndim - 1, width, torch.float32, is_complex)
        if _parity_check(function, signature):
            return True
    return False


@functools.cache
def _parity_check(function: Callable[..., Any], signature: _Signature) -> _Rotation | None:
    with private.outside_the_step():
        for heads_first in (True, False):
            if rotation := _try_layout(function, signature, heads_first):
                return rotation
    return None


def _try_layout(function: Callable[..., Any], signature: _Signature, heads_first: bool) -> _Rotation | None:
    heads = []
    for number in _HEADS[: signature.count]:
        middle = (number, _LENGTH) if heads_first else (_LENGTH, number)
        heads.append(parity.random_values(*(_BATCH, *middle, signature.size)[-signature.ndim :]))
    cos, sin = parity.random_values(2, *(_BATCH, _LENGTH, signature.table_width)[-signature.table_ndim :])

    def own_results(dtype: torch.dtype, table_dtype: torch.dtype) -> list[Any]:
        tensors = [each.to(dtype, copy=True) for each in heads]
        if signature.is_complex:
            tensors.append(torch.complex(cos, sin))
        else:
            tensors += [table.to(table_dtype, copy=True) for table in (cos, sin)]
        results = parity.outcome_of(function, *tensors, *signature.args, **dict(signature.kwargs))
        return list(results) if isinstance(results, tuple) and len(heads) > 1 else [results]

    def reference(heads: list[Tensor], cos: Tensor, sin: Tensor, form: RotaryForm, dtype: torch.dtype) -> list[Tensor]:
        return plain_rotation(heads, cos, sin, dtype, *form)

    found = own_results(torch.float32, torch.float32)
    dtypes = {getattr(result, "dtype", None) for result in own_results(signature.dtype, signature.table_dtype)}
    dtype = dtypes.pop()
    if len(found) != len(heads) or dtypes or dtype not in parity.FLOATS:
        return None
    for form in _forms(signature.size, signature.table_width):
        expected = _turn(heads, cos, sin, _Rotation(form, heads_first, torch.float32), reference)
        if expected and all(map(parity.agree, found, expected)):
            return _Rotation(form, heads_first, dtype)
    return None


def _forms(size: int, table_width: int) -> Iterator[RotaryForm]:
    tables = [(table_width // 2, layout) for layout in (HALVES, ADJACENT, SHARED)] + [(table_width, SHARED)]
    layouts = (HALVES, HALVES), (ADJACENT, ADJACENT), (ADJACENT, HALVES)
    for (pairs, table), (read, written), sign in itertools.product(tables, layouts, (1, -1)):
        if 0 < 2 * pairs <= size:
            yield RotaryForm(pairs, read, written, table, sign)
