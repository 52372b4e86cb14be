"""Runs a model without its weights, to learn what each of its layers costs and which values it depends on."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.recipe.options.option import Machine
from optforge.runtime import private
from optforge.runtime.quiet import no_logging
from optforge.runtime.randomness import random_state, set_random_state
from optforge.runtime.trees import as_arguments, map_tensors, tensors_in
from optforge.tracing.as_cuda import as_on
from optforge.tracing.operator_costs import model_flops
from optforge.tracing.repeats import Repeats
from optforge.tracing.tracer import OperatorCall, Tracer
from optforge.tracing.weightless import weightless_copy

_CPU = torch.device("cpu")


class Source(NamedTuple):
    """Where a value comes from, as far as the inputs alone do not give it."""

    kind: str  # "weight", "output" of a call, "inside" a call, or a "random" draw between calls
    key: Any


@dataclass
class Call:
    """One call of a layer. What runs between two layers counts towards the second."""

    name: str
    needs: set[Source] = field(default_factory=set)
    output: Any = None  # with meta tensors
    flops: float = 0  # of the forward pass, as are the bytes
    moved_bytes: int = 0
    input_bytes: int = 0
    saved_bytes: int = 0  # kept for the backward pass
    matmul_bytes: int = 0


@dataclass
class LayerTrace:
    calls: list[Call]
    result: Call  # what follows the last layer, up to the model's output
    changed_buffers: list[str]  # by code that is in no layer

    def spread(self, repeats: Repeats) -> "LayerTrace":
        """With the calls of the blocks that were left out."""
        order = repeats.order([call.name for call in self.calls])

        def moved(source: Source, shift: int) -> Source:
            if source.kind not in ("output", "inside"):
                return Source("weight", repeats.shifted(source.key, shift)) if source.kind == "weight" else source
            call = source.key[0] if source.kind == "output" else source.key
            is_early = call + 2 * repeats.period < first_copy  # such as a table for all blocks
            place = call if is_early else call + shift
            return Source(source.kind, (place, source.key[1]) if source.kind == "output" else place)

        def copy(call: Call, shift: int) -> Call:
            needs = {moved(source, shift) for source in call.needs}
            return replace(call, name=repeats.shifted(call.name, shift), needs=needs)

        first_copy = next((place for place, (_, shift) in enumerate(order) if shift), len(order))
        calls = [copy(self.calls[call], shift) for call, shift in order]
        return LayerTrace(calls, copy(self.result, len(calls) - len(self.calls)), self.changed_buffers)


class Skeleton:
    """A weightless copy of a model as it is now, which follows only the model's changes of training mode."""

    def __init__(self, model: nn.Module, casts: dict[int, torch.dtype], machine: Machine) -> None:
        self.original, self.machine = model, machine
        self.model = weightless_copy(model, "Use pipeline=none.", casts)

    def trace(self, layers: Sequence[str], inputs: Any, autocast: AbstractContextManager[Any]) -> LayerTrace:
        """`autocast` is the CPU's."""
        for name, module in self.model.named_modules():
            module.training = self.original.get_submodule(name).training
        recorder, tracer = _Recorder(self.model), Tracer(assumed=None)
        tracer.on_call = recorder.note
        modules = {name: self.model.get_submodule(name) for name in layers}
        inside = {module for layer in modules.values() for module in layer.modules()}
        between = {slot: getattr(*slot) for slot in private.stored_buffers(self.model) if slot[0] not in inside}
        args, kwargs = as_arguments(map_tensors(lambda tensor: tensor.to("cpu", copy=True), inputs))
        saving = torch.autograd.graph.saved_tensors_hooks(recorder.note_saved, lambda _: torch.empty(0))
        with ExitStack() as stack:
            stack.callback(set_random_state, random_state(_CPU), _CPU)
            for name, module in modules.items():
                stack.enter_context(mock.patch.object(module, "forward", recorder.around(name, module, module.forward)))
            try:
                with no_logging(), torch.enable_grad(), saving, autocast, as_on(self.machine), tracer.active():
                    output = self.model(*args, **kwargs)
            except Exception as error:  # whatever the model's own code raises
                raise RecipeError(
                    f"{type(self.model).__name__} cannot be split, since it does not run on weights that have no "
                    f"values ({type(error).__name__}: {first_line(error)[:200]}). "
                    "If it branches on them, use pipeline=none."
                ) from error
        result = recorder.current
        result.needs, result.output = recorder.sources_of(tensors_in(output)), map_tensors(_on_meta, output)
        replaced = [name for (owner, name), old in between.items() if getattr(owner, name) is not old]
        return LayerTrace(recorder.calls, result, [*recorder.changed_buffers, *replaced])


class _Recorder:
    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []
        self.current = Call("")
        self.changed_buffers: list[str] = []
        self._in_layer = False
        self._sources = {w.untyped_storage(): {Source("weight", name)} for name, w in model.named_parameters()}
        self._buffers = {getattr(*slot).untyped_storage(): slot[1] for slot in private.stored_buffers(model)}
        self._saved = {*self._sources, *self._buffers}
        self._draws = 0

    def sources_of(self, tensors: Iterable[Tensor]) -> set[Source]:
        return {source for tensor in tensors for source in self._sources.get(tensor.untyped_storage(), ())}

    def around(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._in_layer:
                return forward(*args, **kwargs)
            call, index, self._in_layer = self.current, len(self.calls), True
            call.name, call.input_bytes = name, sum(tensor.nbytes for tensor in tensors_in((args, kwargs)))
            if private.stored_buffers(module):  # BatchNorm does not declare that it writes its statistics
                call.needs |= {Source("inside", n) for n, earlier in enumerate(self.calls) if earlier.name == name}
            output = forward(*args, **kwargs)
            moved = call.moved_bytes
            output = map_tensors(torch.clone, output)  # so that it is never the same memory as an input
            for position, tensor in enumerate(tensors_in(output)):
                self._sources[tensor.untyped_storage()] = {Source("output", (index, position))}
            call.needs.discard(Source("inside", index))
            call.output, call.moved_bytes = map_tensors(_on_meta, output), moved
            self.calls.append(call)
            self.current, self._in_layer = Call(""), False
            return output

        return recorded

    def note_saved(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._saved:
            self._saved.add(storage)
            self.current.saved_bytes += storage.nbytes()

    def note(self, call: OperatorCall) -> None:
        op, inputs, outputs, written = call
        read = {tensor.untyped_storage() for tensor in inputs}
        made = [tensor for tensor in outputs if tensor.untyped_storage() not in read]
        sources = self.sources_of(inputs)
        if self._in_layer:
            self.current.needs |= sources
            sources = {Source("inside", len(self.calls))}
        else:
            self.changed_buffers += [name for t in written if (name := self._buffers.get(t.untyped_storage()))]
            if torch.Tag.nondeterministic_seeded in op.operator.tags:
                self._draws += 1
                sources.add(Source("random", self._draws))
        for tensor in (*made, *written):
            self._sources.setdefault(tensor.untyped_storage(), set()).update(sources)
        if made or written:
            flops = model_flops(op)
            self.current.flops += flops
            self.current.matmul_bytes += sum(tensor.nbytes for tensor in made) if flops else 0
            self.current.moved_bytes += 2 * sum(tensor.nbytes for tensor in (*made, *written))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
