"""Runs torch code on tensors that have a shape and no memory.

Each distinct operator call runs once on torch's fake tensors, and its result is then handed out as an ordinary tensor
over address space that is never touched. That is many times faster than faking every call, and code that checks for
fake tensors or subclasses takes its usual path. What is small and depends on no weight, such as a mask, is computed.
"""

import mmap
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from optforge.cost.operators import Op, Spec, frozen, specs_in, thawed
from optforge.errors import RecipeError, first_line
from optforge.runtime import private
from optforge.runtime.quiet import no_logging

_COMPUTED_ELEMENTS, _COMPUTED_INDICES = 2**16, 2**22  # models test positions and masks more often than floats
_MOST_READS = 10_000  # on one line; more is a loop that waits for a value to change
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_TORCH, _OWN = (str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))
_aten = torch.ops.aten


class NeedsValuesError(RecipeError):
    pass


class _Known(NamedTuple):
    op: Op
    is_view: bool


_known: dict[Any, _Known] = {}  # by operator and arguments; shared, since a search traces the same calls many times


class Hollow(private.TorchDispatchMode):
    def __init__(self, assumed: bool = False) -> None:
        """`assumed` is the outcome of every test of a value that is not there."""
        super().__init__()
        self.assumed = assumed
        self.branches: Counter[str] = Counter()  # where such a test was made
        self.on_call: Callable[[Op, list[Tensor], list[Tensor]], None] | None = None
        self._empty: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._born: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def forget_values(self, tensors: Iterable[Tensor]) -> None:
        """From now on they are neither read nor written."""
        self._empty.update(tensor.untyped_storage() for tensor in tensors)

    def lacks_values(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._empty

    def made_here(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._born

    @contextmanager
    def active(self) -> Iterator[None]:
        def guarded(name: str) -> Callable[..., Any]:
            original = getattr(Tensor, name)

            def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                if self.lacks_values(tensor):
                    raise _needs_values(f"Tensor.{name}")
                return original(tensor, *args, **kwargs)

            return read

        with ExitStack() as stack, torch.random.fork_rng([]), self:
            for name in ("tolist", "numpy"):  # they read memory without calling an operator
                stack.enter_context(mock.patch.object(Tensor, name, guarded(name)))
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace in ("profiler", "prim"):
            return operator(*args, **kwargs)
        inputs = _tensors((*args, *kwargs.values()))
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            result = operator(*args, **kwargs)
            op = Op(str(operator), (), (), None)
        else:
            op, result = self._compute(operator, args, kwargs, inputs)
        if self.on_call:
            self.on_call(op, inputs, _tensors([result]))
        return result

    def _compute(self, operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> tuple[Op, Any]:
        written = _tensors(private.written_arguments(operator, args, kwargs))
        if any(tensor.layout != torch.strided for tensor in inputs) or "sparse" in operator.name():
            raise _needs_values(f"{operator}, on a sparse tensor,")
        has_values = not any(map(self.lacks_values, inputs))
        if not has_values and operator in (_aten._local_scalar_dense.default, _aten.equal.default):
            return Op.of(operator, args, kwargs, None), self._read(operator, args[0])
        if operator is _aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        known = _on_fake_tensors(operator, args, kwargs, may_fail=has_values)
        largest = max([_COMPUTED_ELEMENTS, *(tensor.numel() for tensor in inputs)])
        on_meta = kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in inputs)
        if known is None or known.is_view or on_meta or (has_values and _are_small(known.op.outputs, largest)):
            result = operator(*args, **kwargs)
            if not (known and known.is_view):
                self._born.update(t.untyped_storage() for t in _tensors([result]) if not written)
            return known.op if known else Op.of(operator, args, kwargs, result), result
        self.forget_values(written)
        if not private.returns_its_arguments(operator):
            result = thawed(known.op.result, self.new)
            return known.op, tuple(result) if private.returns_several(operator) else result
        if not private.returns_anything(operator):
            return known.op, None
        return known.op, tuple(written) if private.returns_several(operator) else written[0]

    def _as_positions(self, index: Tensor | None) -> Iterable[Tensor | None]:
        is_mask = index is not None and index.dtype == torch.bool and not self.lacks_values(index)
        return index.nonzero().unbind(1) if index is not None and is_mask else [index]

    def _read(self, operator: Any, tensor: Tensor) -> bool | float:
        place = _caller()
        if place.filename.startswith(f"{_OWN}/training"):  # whether the gradients are finite
            return True
        if operator is not _aten.equal.default and tensor.dtype != torch.bool and not tensor.is_floating_point():
            raise _needs_values("Tensor.item")  # a whole number may well be a size
        where = f"{place.filename}:{place.lineno}"
        self.branches[where] += 1
        if self.branches[where] > _MOST_READS:
            raise _needs_values("a loop")
        return (
            float(self.assumed) if operator is not _aten.equal.default and tensor.is_floating_point() else self.assumed
        )

    def new(self, spec: Spec) -> Tensor:
        tensor = torch.empty(0, dtype=spec.dtype, device="cpu")
        if spec.numel:
            pages = mmap.mmap(-1, spec.span * spec.dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
            tensor = torch.frombuffer(pages, dtype=spec.dtype)
        tensor.as_strided_(spec.shape, spec.strides)
        self._empty.add(tensor.untyped_storage())
        self._born.add(tensor.untyped_storage())
        return tensor


def _are_small(outputs: Iterable[Spec], largest: int) -> bool:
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
        place = _caller()
        raise RecipeError(
            f"{operator} at {place.filename}:{place.lineno} fails on tensors without values: {first_line(error)}"
        ) from error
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


def _caller() -> traceback.FrameSummary:
    """The innermost line that is neither torch's nor the tracer's."""
    frames = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
    return next(frame for frame in frames if not frame.filename.startswith((f"{_TORCH}/", f"{_OWN}/cost/")))


def _needs_values(operation: str) -> NeedsValuesError:
    place = _caller()
    return NeedsValuesError(
        f"{operation} at {place.filename}:{place.lineno} needs values that come from the weights, and an estimate has "
        "none. Give that code fixed shapes, or measure the step with task=bench."
    )
