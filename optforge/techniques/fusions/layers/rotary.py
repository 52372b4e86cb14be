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
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import Transformed
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

# The sizes of the parity check's tensors. All four differ, so that no wrong layout broadcasts by chance.
_BATCH = 2
_LENGTH = 5
_HEADS = (3, 7)  # Of the queries, and of the keys.


class _Signature(NamedTuple):
    """What a call of a rotary function is checked for."""

    tensors: int  # It is 2 for the queries and the keys together, and 1 for either alone.
    ndim: int
    head_size: int
    dtype: torch.dtype
    table_ndim: int
    table_width: int
    table_dtype: torch.dtype
    is_complex: bool  # Whether it gets the two tables as one complex table.
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


class _Rotation(NamedTuple):
    """What a function was found to compute."""

    form: RotaryForm
    heads_first: bool  # Whether it takes (batch, heads, length, size), and not (batch, length, heads, size).
    dtype: torch.dtype  # The dtype of its results.


def fuse_rotary(target: Transformed) -> None:
    """Patches each module whose forward method calls a rotary function of a known form."""
    forwards: dict[Forward, Forward] = {}  # Compiled blocks share their code only if they share a function.
    for module, note_not_fused in replaceable.layers_of(target):
        namespace, functions = _rotary_functions(type(module))
        fused = {}
        for name, function in functions.items():
            if _has_known_form(function):
                fused[name] = _FusedRotary(function, name, note_not_fused)
            else:
                note_not_fused("rotary", _unknown_form(name))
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
    """Returns the globals of a class's forward method, and those among them that it names and that take tables."""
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
        if takes_tables and replaceable.only_computes(function):
            found[name] = value
    return forward.__globals__, found


def _with_replaced_globals(plain: Forward, namespace: dict[str, Any], fused: dict[str, "_FusedRotary"]) -> Forward:
    """Returns a forward method that runs `plain` with the entries of `fused` put into its `namespace`."""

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
    """Stands in for a family's rotary function. A call that the kernel cannot serve goes to the `original`."""

    def __init__(self, original: Callable[..., Any], name: str, note_not_fused: Callable[[str, str], None]) -> None:
        self.original = original
        self.name = name
        self.note_not_fused = note_not_fused

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = list(itertools.takewhile(torch.is_tensor, args))
        further_args = args[len(tensors) :]
        is_complex = bool(tensors) and tensors[-1].is_complex()
        if is_complex:
            table = tensors.pop()
            tensors += [table.real, table.imag]
        if len(tensors) not in (3, 4) or not replaceable.takes_kernels(*tensors):
            return self.original(*args, **kwargs)

        *heads, cos, sin = tensors
        signature = _signature_of(heads, cos, sin, is_complex, further_args, kwargs)
        rotation = None if signature is None else _parity_check(self.original, signature)
        turned = None if rotation is None else _turn(heads, cos, sin, rotation, rotate)
        if turned is None:
            self.note_not_fused("rotary", _unknown_form(self.name))
            return self.original(*args, **kwargs)
        return turned[0] if len(turned) == 1 else tuple(turned)


def _signature_of(
    heads: list[Tensor], cos: Tensor, sin: Tensor, is_complex: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Signature | None:
    """Returns None for a call that no form of the kernel could serve."""
    first = heads[0]
    if len({(each.ndim, each.shape[-1:], each.dtype) for each in heads}) > 1 or first.ndim not in (3, 4):
        return None
    if cos.shape != sin.shape or cos.dtype != sin.dtype or cos.ndim not in range(2, first.ndim):
        return None
    if cos.requires_grad or sin.requires_grad:
        return None
    if not all(value is None or isinstance(value, int) for value in (*args, *kwargs.values())):
        return None
    return _Signature(
        tensors=len(heads),
        ndim=first.ndim,
        head_size=first.shape[-1],
        dtype=first.dtype,
        table_ndim=cos.ndim,
        table_width=cos.shape[-1],
        table_dtype=cos.dtype,
        is_complex=is_complex,
        args=args,
        kwargs=tuple(kwargs.items()),
    )


def _turn(
    heads: list[Tensor], cos: Tensor, sin: Tensor, rotation: _Rotation, kernel: Callable[..., list[Tensor]]
) -> list[Tensor] | None:
    """Runs `kernel` on views of the tensors as it takes them, and returns its results as the model expects them.

    It returns None if the tables or the keys do not fit the queries' shape.
    """
    has_batch = heads[0].ndim == 4
    if not has_batch:
        heads = [each[None] for each in heads]
    if not rotation.heads_first:
        heads = [each.transpose(1, 2) for each in heads]
    if cos.ndim == 2:
        cos = cos[None]
        sin = sin[None]
    batch, _, length, _ = heads[0].shape
    key_batch, _, key_length, _ = heads[-1].shape
    if len(cos) not in (1, batch) or cos.shape[1] != length or key_batch != batch or key_length != length:
        return None
    turned = kernel(heads, cos, sin, rotation.form, rotation.dtype)
    if not rotation.heads_first:
        turned = [each.transpose(1, 2) for each in turned]
    return turned if has_batch else [each[0] for each in turned]


def _has_known_form(function: Callable[..., Any]) -> bool:
    """Whether some usual call of it passes the parity check."""
    for is_complex, tensors, ndim, table_width in itertools.product((False, True), (2, 1), (4, 3), (8, 4)):
        signature = _Signature(
            tensors=tensors,
            ndim=ndim,
            head_size=8,
            dtype=torch.float32,
            table_ndim=ndim - 1,
            table_width=table_width,
            table_dtype=torch.float32,
            is_complex=is_complex,
        )
        if _parity_check(function, signature):
            return True
    return False


@functools.cache
def _parity_check(function: Callable[..., Any], signature: _Signature) -> _Rotation | None:
    """Returns the rotation that `function` computes in calls of this signature, if the kernel knows it."""
    with private.outside_the_step():
        for heads_first in (True, False):
            if rotation := _try_layout(function, signature, heads_first):
                return rotation
    return None


def _try_layout(function: Callable[..., Any], signature: _Signature, heads_first: bool) -> _Rotation | None:
    """Runs the parity check with the heads before the positions, or after them."""
    # A call with fewer dimensions has no batch.
    heads = []
    for number in _HEADS[: signature.tensors]:
        middle = (number, _LENGTH) if heads_first else (_LENGTH, number)
        shape = (_BATCH, *middle, signature.head_size)
        heads.append(random_values(*shape[-signature.ndim :]))
    table_shape = (_BATCH, _LENGTH, signature.table_width)
    cos, sin = random_values(2, *table_shape[-signature.table_ndim :])

    def own_results(dtype: torch.dtype, table_dtype: torch.dtype) -> list[Any]:
        tensors = [each.to(dtype, copy=True) for each in heads]
        if signature.is_complex:
            tensors.append(torch.complex(cos, sin))
        else:
            tensors += [table.to(table_dtype, copy=True) for table in (cos, sin)]
        results = outcome_of(function, *tensors, *signature.args, **dict(signature.kwargs))
        return list(results) if isinstance(results, tuple) and len(heads) > 1 else [results]

    def reference(heads: list[Tensor], cos: Tensor, sin: Tensor, form: RotaryForm, dtype: torch.dtype) -> list[Tensor]:
        return plain_rotation(heads, cos, sin, dtype, *form)

    # The values are compared in fp32. The call's own dtypes only show which dtype the results have.
    found = own_results(torch.float32, torch.float32)
    dtypes = {getattr(result, "dtype", None) for result in own_results(signature.dtype, signature.table_dtype)}
    if len(found) != len(heads) or len(dtypes) != 1:
        return None
    dtype = dtypes.pop()
    if dtype not in replaceable.FLOATS:
        return None
    for form in _forms(signature.head_size, signature.table_width):
        expected = _turn(heads, cos, sin, _Rotation(form, heads_first, torch.float32), reference)
        if expected and all(map(agrees_elementwise, found, expected)):
            return _Rotation(form, heads_first, dtype)
    return None


def _forms(head_size: int, table_width: int) -> Iterator[RotaryForm]:
    """Yields every form that the kernel knows and that fits these sizes."""
    # A table usually has two entries for each pair, but it may have just one.
    tables = [(table_width // 2, layout) for layout in (HALVES, ADJACENT, SHARED)]
    tables.append((table_width, SHARED))
    layouts = [(HALVES, HALVES), (ADJACENT, ADJACENT), (ADJACENT, HALVES)]
    for (pairs, table), (read, written), sign in itertools.product(tables, layouts, (1, -1)):
        if 0 < 2 * pairs <= head_size:
            yield RotaryForm(pairs, read, written, table, sign)
