"""Runs torch code on tensors that have a shape and no memory.

`Tracer` is a dispatch mode, so it sees every operator. It does one of two things with each:

- If the operator depends on no weight and its result is small, as for a mask or for positions, it is computed. Models
  branch on such values.
- Otherwise it is skipped, and its result is a new weightless tensor of the right layout (see weightless.py).

The layout comes from running the call on torch's fake tensors, once for each distinct call. For example, the first
`mm` of [4096, 1024] by [1024, 1024] is faked, and the same product in every other block is looked up. That is many
times faster than faking every call, and code that checks for fake tensors or subclasses takes its usual path.
"""

import functools
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError, first_line
from optforge.runtime import private
from optforge.tracing.operators import Op, Spec, frozen, specs_in, thawed
from optforge.tracing.private import Operator
from optforge.tracing.weightless import forget_values, lacks_values, weightless

# The most elements of a result that is computed. Models test positions and masks more often than floats.
_MOST_COMPUTED_FLOATS = 2**16
_MOST_COMPUTED_INDICES = 2**22
_MOST_READS_ON_ONE_LINE = 10_000  # more is a loop that waits for a value to change

_aten = torch.ops.aten
_READS_A_VALUE = (_aten._local_scalar_dense.default, _aten.equal.default)
_READS_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class NeedsValuesError(RecipeError):
    """The model needs a value that comes from its weights, and a trace has none."""


class OperatorCall(NamedTuple):
    """What a tracer reports of one operator."""

    op: Op
    inputs: list[Tensor]
    outputs: list[Tensor]
    written: list[Tensor]  # the inputs that it changes in place


class _FakedCall(NamedTuple):
    """What a call gave on fake tensors."""

    op: Op
    is_view: bool


class _OperatorFacts(NamedTuple):
    """What holds for every call of an operator. Torch takes longer to say so than the rest of a skipped call does."""

    is_traced: bool
    view: Op | None  # stands for all its calls, if it only makes a view
    is_sparse: bool
    reads_a_value: bool


@functools.cache
def _facts_of(operator: Operator) -> _OperatorFacts:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return _OperatorFacts(
        is_traced=operator.namespace not in ("profiler", "prim"),
        view=Op(str(operator), (), (), None) if is_view else None,
        is_sparse="sparse" in operator.name(),
        reads_a_value=operator in _READS_A_VALUE,
    )


# All tracers share this, since a search traces the same calls many times.
_faked_calls: dict[tuple[object, ...], _FakedCall] = {}


class _GuardedReads(TorchFunctionMode):
    """Refuses the methods that read a tensor's memory without calling an operator, and so would pass the tracer by."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_MEMORY and lacks_values(args[0]):
            raise _needs_values(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


class Tracer(private.TorchDispatchMode):
    """Runs operators without values inside `active()`, for the calling thread alone.

    Attributes:
        assumed: The outcome of every test of a value that is not there, such as `if x.sum() > 0`. With None such a
            test is an error, and all that depends on no weight is computed, however large it is.
        branches: How often such a test was made, by file and line.
        on_call: Is called after each operator, to record it.
    """

    def __init__(self, assumed: bool | None = False) -> None:
        super().__init__()
        self.assumed = assumed
        self.branches: Counter[str] = Counter()
        self.on_call: Callable[[OperatorCall], None] | None = None
        self._made_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def made_here(self, tensor: Tensor) -> bool:
        """Tells whether a tensor was allocated under this tracer, and so is none that the user still needs."""
        return tensor.untyped_storage() in self._made_storages

    @contextmanager
    def active(self) -> Iterator[None]:
        """Traces the code in the `with` block, and restores the random state afterwards."""
        with torch.random.fork_rng([]), _GuardedReads(), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = _facts_of(operator)
        if not facts.is_traced:
            return operator(*args, **kwargs)
        if getattr(kwargs.get("device"), "type", None) == "cuda":
            kwargs["device"] = torch.device("cpu")
        inputs = _tensors_in((*args, *kwargs.values()))
        written = _tensors_in(private.written_arguments(operator, args, kwargs))
        if facts.view:
            op = facts.view
            result = operator(*args, **kwargs)  # a view touches no memory
        else:
            op, result = self._compute_or_skip(operator, args, kwargs, inputs, written)
        if self.on_call:
            self.on_call(OperatorCall(op, inputs, _tensors_in([result]), written))
        return result

    def _compute_or_skip(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> tuple[Op, Any]:
        """Returns the description of a call, and the result to hand to its caller."""
        facts = _facts_of(operator)
        if facts.is_sparse or any(tensor.layout != torch.strided for tensor in inputs):
            raise _needs_values(f"{operator}, on a sparse tensor,")
        has_values = not any(map(lacks_values, inputs))
        if not has_values and facts.reads_a_value:
            return Op.of(operator, args, kwargs, None), self._assume_value(operator, args[0])
        if operator is _aten.index.Tensor:
            indexed, indices = args
            args = (indexed, _masks_as_positions(indices))

        faked = _call_on_fake_tensors(operator, args, kwargs, may_fail=has_values)
        if faked is not None and faked.is_view:
            return faked.op, operator(*args, **kwargs)
        on_meta = kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in inputs)
        if faked is None or on_meta or (has_values and self._is_cheap(faked.op, inputs)):
            result = operator(*args, **kwargs)
            if not written:
                self._made_storages.update(tensor.untyped_storage() for tensor in _tensors_in([result]))
            op = Op.of(operator, args, kwargs, result) if faked is None else faked.op
            return op, result

        forget_values(written)
        if not private.returns_its_arguments(operator):
            result = thawed(faked.op.result, self._new_tensor)
            return faked.op, tuple(result) if private.returns_several(operator) else result
        if not private.returns_anything(operator):
            return faked.op, None
        return faked.op, tuple(written) if private.returns_several(operator) else written[0]

    def _is_cheap(self, op: Op, inputs: list[Tensor]) -> bool:
        """Tells whether the results are small enough to compute. One that is no larger than an input always is."""
        if self.assumed is None:
            return True
        largest_input = max(map(Tensor.numel, inputs), default=0)
        for spec in op.outputs:
            most = _MOST_COMPUTED_FLOATS if spec.dtype.is_floating_point else _MOST_COMPUTED_INDICES
            if spec.numel > max(most, largest_input):
                return False
        return True

    def _assume_value(self, operator: Operator, tensor: Tensor) -> bool | float:
        """Makes up the result of `item`, `bool` or `equal` on a tensor that has no values."""
        is_test = operator is _aten.equal.default or tensor.dtype == torch.bool
        may_be_a_size = not is_test and not tensor.is_floating_point()
        if self.assumed is None or may_be_a_size:
            raise _needs_values("Tensor.item")
        line = _calling_line()
        self.branches[line] += 1
        if self.branches[line] > _MOST_READS_ON_ONE_LINE:
            raise _needs_values("a loop")
        return self.assumed if is_test else float(self.assumed)

    def _new_tensor(self, spec: Spec) -> Tensor:
        tensor = weightless(spec)
        self._made_storages.add(tensor.untyped_storage())
        return tensor


def _masks_as_positions(indices: Iterable[Tensor | None]) -> list[Tensor | None]:
    """Replaces each boolean index that has values by the positions that it selects, whose shape fixes the result's."""
    replaced: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and not lacks_values(index):
            replaced += index.nonzero().unbind(1)
        else:
            replaced.append(index)
    return replaced


def _call_on_fake_tensors(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], may_fail: bool
) -> _FakedCall | None:
    """Learns the layout of a call's result, and remembers it.

    With `may_fail`, which is for inputs that have values, it returns None where only running the call can tell.
    """
    frozen_args = frozen(args)
    frozen_kwargs = frozen(tuple(kwargs.items()))
    types = tuple(type(value) for value in args)  # 1 and 1.0 are equal as keys, and promote differently
    key = (operator, frozen_args, frozen_kwargs, torch.get_default_dtype(), types)
    faked = _faked_calls.get(key)
    if faked is not None:
        return faked

    name = str(operator)
    if private.returns_its_arguments(operator):
        written = private.written_arguments(operator, args, kwargs)
        _faked_calls[key] = _FakedCall(Op(name, frozen_args, frozen_kwargs, frozen(written)), is_view=False)
        return _faked_calls[key]

    try:
        fake_args = thawed(frozen_args, _fake)
        fake_kwargs = {keyword: thawed(value, _fake) for keyword, value in frozen_kwargs}
        with private.fake_tensor_mode():
            result = operator(*fake_args, **fake_kwargs)
    except Exception as error:
        if may_fail:
            return None
        if isinstance(error, private.value_dependent_errors()):
            raise _needs_values(name) from None
        raise RecipeError(
            f"{name} at {_calling_line()} fails on tensors without values: {first_line(error)}"
        ) from error

    op = Op(name, frozen_args, frozen_kwargs, frozen(result))
    if not any(specs_in(op.result)):  # the result is a plain value, which holds for these inputs only
        return None if may_fail else _FakedCall(op, is_view=False)
    input_storages = {tensor.untyped_storage() for tensor in _tensors_in(fake_args)}
    is_view = all(tensor.untyped_storage() in input_storages for tensor in _tensors_in([result]))
    if is_view:
        op = Op(name, (), (), None)
    _faked_calls[key] = _FakedCall(op, is_view)
    return _faked_calls[key]


def _fake(spec: Spec) -> Tensor:
    on_meta = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
    return private.fake_on_cpu(on_meta)


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Finds the tensors in an operator's arguments. They nest only in lists and tuples, which makes this quick."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _calling_line() -> str:
    """Returns the innermost file and line on the stack that is neither torch's nor the tracer's, for a message."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", "optforge.tracing.")):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


def _needs_values(operation: str) -> NeedsValuesError:
    return NeedsValuesError(
        f"{operation} at {_calling_line()} needs values that come from the weights, and a trace has none.\n"
        "Give that code fixed shapes, or measure the step with task=bench."
    )
