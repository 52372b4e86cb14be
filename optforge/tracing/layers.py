"""Runs a model's forward pass without weights, to learn what each layer costs and which values it depends on.

A pipeline needs both to cut a model that it knows nothing about. The costs balance the stages, and the dependencies say
what has to be sent across a cut, or that a cut is impossible.

The dependencies are found by following storages. Each one carries the set of `Source`s that its values come from, and
an operator passes the sources of its inputs on to its results. For `head(block(embed(ids)) + table)`, the call of
`head` needs its own weight, the output of `block`, and the weight `table`. What comes from the model's inputs alone,
such as a mask, has no source, since every stage can compute it.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple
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
    """Where a value comes from, as far as the model's inputs alone do not give it.

    | kind     | the value is                                 | key                                          |
    |----------|----------------------------------------------|----------------------------------------------|
    | "weight" | a parameter                                  | its name                                     |
    | "output" | returned by a call                           | the call's index, and the tensor's position  |
    | "inside" | made inside a call, which does not return it | the call's index                             |
    | "random" | drawn between two calls                      | the number of the draw                       |
    """

    kind: Literal["weight", "output", "inside", "random"]
    key: Any


@dataclass
class Call:
    """One call of a layer. What runs between two layers counts towards the second.

    Attributes:
        name: The layer's name in the model.
        needs: The sources of all that the layer reads.
        output: What it returns, with meta tensors.
        flops: The arithmetic of its forward pass.
        moved_bytes: Roughly the memory traffic of its forward pass.
        input_bytes: The size of the tensors that it is called with.
        saved_bytes: The activations that it keeps for the backward pass.
        matmul_bytes: The results of its matmuls, which selective checkpointing keeps.
    """

    name: str
    needs: set[Source] = field(default_factory=set)
    output: Any = None
    flops: float = 0
    moved_bytes: int = 0
    input_bytes: int = 0
    saved_bytes: int = 0
    matmul_bytes: int = 0


@dataclass
class LayerTrace:
    """One forward pass, as a row of calls.

    Attributes:
        calls: The calls of the layers, in order.
        result: What follows the last layer, up to the model's output.
        changed_buffers: The names of the buffers that are changed by code outside every layer.
    """

    calls: list[Call]
    result: Call
    changed_buffers: list[str]

    def spread(self, repeats: Repeats) -> "LayerTrace":
        """Returns the trace of the full model, given this one of a model with repeated blocks left out."""
        order = repeats.order([call.name for call in self.calls])
        first_shifted = next((index for index, call in enumerate(order) if call.shift), len(order))
        # A call that lies before the middle unit's neighbour, such as that of a table for all blocks, exists only once.
        first_repeated = first_shifted - 2 * repeats.period

        def shifted_index(index: int, shift: int) -> int:
            return index if index < first_repeated else index + shift

        def shifted_source(source: Source, shift: int) -> Source:
            if source.kind == "weight":
                return Source("weight", repeats.shifted(source.key, shift))
            if source.kind == "output":
                index, position = source.key
                return Source("output", (shifted_index(index, shift), position))
            if source.kind == "inside":
                return Source("inside", shifted_index(source.key, shift))
            return source

        def shifted_call(call: Call, shift: int) -> Call:
            needs = {shifted_source(source, shift) for source in call.needs}
            return replace(call, name=repeats.shifted(call.name, shift), needs=needs)

        calls = [shifted_call(self.calls[traced_call], shift) for traced_call, shift in order]
        result = shifted_call(self.result, len(calls) - len(self.calls))
        return LayerTrace(calls, result, self.changed_buffers)


class Skeleton:
    """A weightless copy of a model as it is now. Of later changes to the model it follows only the training mode."""

    def __init__(self, model: nn.Module, casts: dict[int, torch.dtype], machine: Machine) -> None:
        """Copies the model, with the dtypes that `casts` gives by each weight's id, to be traced as on `machine`."""
        self.original = model
        self.machine = machine
        self.model = weightless_copy(model, "Use pipeline=none.", casts)

    def trace(self, layers: Sequence[str], inputs: Any, autocast: AbstractContextManager[Any]) -> LayerTrace:
        """Traces one forward pass.

        Args:
            layers: The names of the modules between which the model may be cut.
            inputs: The inputs of one micro-batch.
            autocast: The autocast to run under. It has to be the CPU's, also when the machine is a GPU.
        """
        for name, module in self.model.named_modules():
            module.training = self.original.get_submodule(name).training
        modules = {name: self.model.get_submodule(name) for name in layers}
        in_layers = {module for layer in modules.values() for module in layer.modules()}
        outer_buffers = {
            (owner, name): getattr(owner, name)
            for owner, name in private.stored_buffers(self.model)
            if owner not in in_layers
        }
        args, kwargs = as_arguments(map_tensors(lambda tensor: tensor.to("cpu", copy=True), inputs))

        recorder = _LayerRecorder(self.model)
        tracer = Tracer(assumed=None)
        tracer.on_call = recorder.note
        noting_saved = torch.autograd.graph.saved_tensors_hooks(recorder.note_saved, lambda _: torch.empty(0))
        with ExitStack() as stack:
            stack.callback(set_random_state, random_state(_CPU), _CPU)
            for name, module in modules.items():
                stack.enter_context(mock.patch.object(module, "forward", recorder.around(name, module, module.forward)))
            try:
                with no_logging(), torch.enable_grad(), noting_saved, autocast, as_on(self.machine), tracer.active():
                    output = self.model(*args, **kwargs)
            except Exception as error:  # the model's own code may raise anything
                raise RecipeError(
                    f"{type(self.model).__name__} cannot be split, since it does not run on weights that have no "
                    f"values ({type(error).__name__}: {first_line(error)[:200]}). "
                    "If it branches on them, use pipeline=none."
                ) from error

        result = recorder.current
        result.needs = recorder.sources_of(tensors_in(output))
        result.output = map_tensors(_on_meta, output)
        replaced = [name for (owner, name), before in outer_buffers.items() if getattr(owner, name) is not before]
        return LayerTrace(recorder.calls, result, [*recorder.changed_buffers, *replaced])


class _LayerRecorder:
    """Fills in one `Call` after another, and follows the sources of every storage."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []
        self.current = Call("")
        self.changed_buffers: list[str] = []
        self._in_layer = False
        self._sources = {
            weight.untyped_storage(): {Source("weight", name)} for name, weight in model.named_parameters()
        }
        self._buffer_names = {
            getattr(owner, name).untyped_storage(): name for owner, name in private.stored_buffers(model)
        }
        self._not_activations = {*self._sources, *self._buffer_names}  # and later those that are counted already
        self._random_draws = 0

    def sources_of(self, tensors: Iterable[Tensor]) -> set[Source]:
        return {source for tensor in tensors for source in self._sources.get(tensor.untyped_storage(), ())}

    def around(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a layer's `forward`, so that each run of it completes a `Call`."""

        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._in_layer:
                return forward(*args, **kwargs)
            index = len(self.calls)
            call = self.current
            call.name = name
            call.input_bytes = sum(tensor.nbytes for tensor in tensors_in((args, kwargs)))
            # BatchNorm does not declare that it writes its statistics, so a later call is taken to need the earlier.
            if private.stored_buffers(module):
                earlier_calls = (number for number, earlier in enumerate(self.calls) if earlier.name == name)
                call.needs |= {Source("inside", number) for number in earlier_calls}

            self._in_layer = True
            output = forward(*args, **kwargs)
            # An output gets a storage of its own, since it may be a view of an input. That copy is no real traffic.
            moved_bytes = call.moved_bytes
            output = map_tensors(torch.clone, output)
            for position, tensor in enumerate(tensors_in(output)):
                self._sources[tensor.untyped_storage()] = {Source("output", (index, position))}
            call.needs.discard(Source("inside", index))
            call.output = map_tensors(_on_meta, output)
            call.moved_bytes = moved_bytes
            self._in_layer = False

            self.calls.append(call)
            self.current = Call("")
            return output

        return recorded

    def note_saved(self, tensor: Tensor) -> None:
        """Counts a tensor that autograd saves for the backward pass."""
        storage = tensor.untyped_storage()
        if storage not in self._not_activations:
            self._not_activations.add(storage)
            self.current.saved_bytes += storage.nbytes()

    def note(self, call: OperatorCall) -> None:
        """Passes the sources of an operator's inputs on to its results, and adds its cost to the current call."""
        input_storages = {tensor.untyped_storage() for tensor in call.inputs}
        made = [tensor for tensor in call.outputs if tensor.untyped_storage() not in input_storages]
        results = [*made, *call.written]

        sources = self.sources_of(call.inputs)
        if self._in_layer:
            self.current.needs |= sources
            sources = {Source("inside", len(self.calls))}
        else:
            for tensor in call.written:
                if tensor.untyped_storage() in self._buffer_names:
                    self.changed_buffers.append(self._buffer_names[tensor.untyped_storage()])
            if torch.Tag.nondeterministic_seeded in call.op.operator.tags:
                self._random_draws += 1
                sources.add(Source("random", self._random_draws))
        for tensor in results:
            self._sources.setdefault(tensor.untyped_storage(), set()).update(sources)

        if results:
            flops = model_flops(call.op)
            self.current.flops += flops
            if flops:
                self.current.matmul_bytes += sum(tensor.nbytes for tensor in made)
            self.current.moved_bytes += 2 * sum(tensor.nbytes for tensor in results)  # as much is read as is written


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
