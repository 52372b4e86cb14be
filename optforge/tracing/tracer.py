"""Runs torch code on tensors that have a shape and no memory.

Each distinct operator call runs once on torch's fake tensors, and its result is then handed out as an ordinary,
weightless tensor. That is many times faster than faking every call, and code that checks for fake tensors or subclasses
takes its usual path. What is small and depends on no weight, such as a mask, is computed.
"""

import math
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError, first_line
from optforge.runtime import private
from optforge.runtime.quiet import no_logging
from optforge.tracing.operators import Op, Spec, frozen, specs_in, thawed
from optforge.tracing.weightless import forget_values, lacks_values, weightless

_COMPUTED_ELEMENTS, _COMPUTED_INDICES = 2**16, 2**22  # models test positions and masks more often than floats
_MOST_READS = 10_000  # on one line; more is a loop that waits for a value to change
_aten = torch.ops.aten


class NeedsValuesError(RecipeError):
    pass


class OperatorCall(NamedTuple):
    op: Op
    inputs: list[Tensor]
    outputs: list[Tensor]
    written: list[Tensor]  # the inputs that it changes in place


class _Known(NamedTuple):
    op: Op
    is_view: bool


_known: dict[Any, _Known] = {}  # by operator and arguments; shared, since a search traces the same calls many times


class _GuardedReads(TorchFunctionMode):
    """These read memory without calling an operator. Like the tracer, a mode holds for its own thread alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and lacks_values(args[0]):
            raise _needs_values(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


class Tracer(private.TorchDispatchMode):
    """Owns the running of operators without values. What is recorded of them is up to `on_call`."""

    def __init__(self, assumed: bool | None = False) -> None:
        """`assumed` is the outcome of every test of a value that is not there.

        With None such a test is an error, and all that depends on no weight is computed, however large.
        """
        super().__init__()
        self.assumed = assumed
        self.branches: Counter[str] = Counter()  # where such a test was made
        self.on_call: Callable[[OperatorCall], None] | None = None
        self._born: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def made_here(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._born

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.random.fork_rng([]), _GuardedReads(), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace in ("profiler", "prim"):
            return operator(*args, **kwargs)
        if getattr(kwargs.get("device"), "type", None) == "cuda":
            kwargs["device"] = torch.device("cpu")
        inputs = _tensors((*args, *kwargs.values()))
        written = _tensors(private.written_arguments(operator, args, kwargs))
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            op, result = Op(str(operator), (), (), None), operator(*args, **kwargs)
        else:
            op, result = self._compute(operator, args, kwargs, inputs, written)
        if self.on_call:
            self.on_call(OperatorCall(op, inputs, _tensors([result]), written))
        return result

    def _compute(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]) -> Any:
        if any(tensor.layout != torch.strided for tensor in inputs) or "sparse" in operator.name():
            raise _needs_values(f"{operator}, on a sparse tensor,")
        has_values = not any(map(lacks_values, inputs))
        if not has_values and operator in (_aten._local_scalar_dense.default, _aten.equal.default):
            return Op.of(operator, args, kwargs, None), self._read(operator, args[0])
        if operator is _aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        known = _on_fake_tensors(operator, args, kwargs, may_fail=has_values)
        largest = math.inf if self.assumed is None else max([_COMPUTED_ELEMENTS, *map(Tensor.numel, inputs)])
        on_meta = kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in inputs)
        if known is None or known.is_view or on_meta or (has_values and _are_small(known.op.outputs, largest)):
            result = operator(*args, **kwargs)
            if not (known and known.is_view):
                self._born.update(t.untyped_storage() for t in _tensors([result]) if not written)
            return known.op if known else Op.of(operator, args, kwargs, result), result
        forget_values(written)
        if not private.returns_its_arguments(operator):
            result = thawed(known.op.result, self._new)
            return known.op, tuple(result) if private.returns_several(operator) else result
        if not private.returns_anything(operator):
            return known.op, None
        return known.op, tuple(written) if private.returns_several(operator) else written[0]

    def _as_positions(self, index: Tensor | None) -> Iterable[Tensor | None]:
        is_mask = index is not None and index.dtype == torch.bool and not lacks_values(index)
        return index.nonzero().unbind(1) if index is not None and is_mask else [index]

    def _read(self, operator: Any, tensor: Tensor) -> bool | float:
        is_test = operator is _aten.equal.default or tensor.dtype == torch.bool
        if self.assumed is None or not (is_test or tensor.is_floating_point()):  # a whole number may well be a size
            raise _needs_values("Tensor.item")
        self.branches[where := _caller()] += 1
        if self.branches[where] > _MOST_READS:
            raise _needs_values("a loop")
        return self.assumed if is_test else float(self.assumed)

    def _new(self, spec: Spec) -> Tensor:
        tensor = weightless(spec)
        self._born.add(tensor.untyped_storage())
        return tensor


def _are_small(outputs: Iterable[Spec], largest: float) -> bool:
    return all(s.numel <= max(largest, 0 if s.dtype.is_floating_point else _COMPUTED_INDICES) for s in outputs)


def _on_fake_tensors(operator: Any, args: Any, kwargs: dict[str, Any], may_fail: bool) -> _Known | None:
    types = tuple(type(value) for value in args)  # 1 and 1.0 are equal keys, and promote differently
    key = operator, frozen(args), frozen(tuple(kwargs.items())), torch.get_default_dtype(), types
    if (known := _known.get(key)) is not None:
        return known
    op = Op(str(operator), key[1], key[2], None)
    if private.returns_its_arguments(operator):
        _known[key] = _Known(op._replace(result=frozen(private.written_arguments(operator, args, kwargs))), False)
        return _known[key]

    def fake(spec: Spec) -> Tensor:
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="cpu")

    try:
        with no_logging(), private.fake_tensor_mode():
            fake_args = thawed(op.args, fake)
            result = operator(*fake_args, **{name: thawed(value, fake) for name, value in op.kwargs})
    except Exception as error:
        if may_fail:
            return None
        if isinstance(error, private.value_dependent_errors()):
            raise _needs_values(str(operator)) from None
        raise RecipeError(f"{operator} at {_caller()} fails on tensors without values: {first_line(error)}") from error
    storages = {tensor.untyped_storage() for tensor in _tensors(fake_args)}
    outputs = _tensors([result])
    is_view = bool(outputs) and all(tensor.untyped_storage() in storages for tensor in outputs)
    if not any(specs_in(frozen(result))):  # a value, which holds for these inputs only
        return None if may_fail else _Known(op._replace(result=frozen(result)), False)
    _known[key] = _Known(op._replace(args=(), kwargs=()) if is_view else op._replace(result=frozen(result)), is_view)
    return _known[key]


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _caller() -> str:
    """For messages: the innermost line that is neither torch's nor the tracer's."""
    inner = ("torch.", "optforge.tracing.")
    frames = traceback.walk_stack(sys._getframe())
    lines = ((frame, n) for frame, n in frames if not frame.f_globals.get("__name__", "").startswith(inner))
    return next(f"{frame.f_code.co_filename}:{number}" for frame, number in lines)


def _needs_values(operation: str) -> NeedsValuesError:
    return NeedsValuesError(
        f"{operation} at {_caller()} needs values that come from the weights, and a trace has none.\n"
        "Give that code fixed shapes, or measure the step with task=bench."
    )
