"""Runs one chunk of the model as a module from the flat tensor that it receives to the flat tensor that it sends.

Each chunk calls the model's own forward method from the top. A router in front of every layer decides what the layer
does. For the middle one of the chunks [wte, wpe, h.0], [h.1, h.2] and [h.3, ln_f, lm_head]:

    wte, wpe   do not run, and return NaN of the right shape, which nothing in this chunk depends on
    h.0        does not run, and returns the tensor that was received
    h.1, h.2   run
    after h.2  an exception leaves the forward method, and the output of h.2 is sent on

A message is the values that cross the cut, flattened and joined, then any padding, and last one element that links the
output to the input in autograd's graph.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.parallel.pipeline.cuts import Value, traced_tensor, values_crossing, weights_read
from optforge.parallel.pipeline.split import Split
from optforge.parallel.placement import placeholder
from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.patches import Patches, forward_of
from optforge.tracing.layers import LayerTrace

_SAME_PATH_RULE = (
    "A pipeline needs the same layers to run for every batch, in training and in evaluation. Use pipeline=none."
)


class Route:
    """What crosses each cut, for micro-batches of one shape. Making one refuses a trace that does not fit the plan.

    Attributes:
        trace: The calls of such a micro-batch.
        values: The values that go into each chunk. The first entry is empty, and so is an extra one at the end.
    """

    def __init__(self, trace: LayerTrace, plan: Split) -> None:
        for traced, planned in itertools.zip_longest((call.name for call in trace.calls), plan.calls):
            if traced != planned:
                raise _another_path(traced or planned)
        for chunk, held in enumerate(plan.weights):
            calls = plan.call_range(chunk)
            absent = weights_read(trace, calls.start, calls.stop) - held
            if absent:
                raise RecipeError(f"This batch uses {min(absent)} on a stage that does not hold it. {_SAME_PATH_RULE}")

        self.trace = trace
        cuts = plan.edges[1:-1]
        self.values: list[list[Value]] = [[], *(values_crossing(trace, cut) for cut in cuts), []]

    def elements(self, chunk: int) -> int:
        """Returns the number of elements that go into the chunk."""
        return sum(traced_tensor(self.trace, value).numel() for value in self.values[chunk])

    def dtype(self, chunk: int) -> torch.dtype:
        """Returns a dtype that holds all the values that go into the chunk exactly."""
        dtypes = [traced_tensor(self.trace, value).dtype for value in self.values[chunk]]
        return functools.reduce(torch.promote_types, dtypes or [torch.float32])


def _another_path(layer: str) -> RecipeError:
    return RecipeError(f"This batch takes another path through the model, at {layer}. {_SAME_PATH_RULE}")


class _ChunkDone(BaseException):
    """Leaves the model's forward method. No `except Exception` in the model can catch this."""


@dataclass
class _Pass:
    """The state of one forward pass of a chunk."""

    route: Route
    own_calls: range
    values: dict[Value, Tensor]  # It starts with the values that were received, and collects those to send.
    to_send: list[Value]
    next_call: int = 0
    in_layer: bool = False


class LayerUnit(nn.Module):
    """What FSDP2 wraps in place of a layer, so that it gathers the layer only when that really runs."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(self.layer, *args, **kwargs)


class Router:
    """Stands in front of every layer, and decides whether it runs. `own` has the names of this stage's layers."""

    def __init__(self, model: nn.Module, plan: Split, own: set[str], device: torch.device, patches: Patches) -> None:
        self.plan = plan
        self.device = device
        self.units: dict[nn.Module, LayerUnit] = {}  # It has the layers that FSDP2 gathers one by one.
        self.current: _Pass | None = None
        self._own = own
        for name in set(plan.calls):
            self._intercept(name, model.get_submodule(name), patches)

    def _intercept(self, name: str, layer: nn.Module, patches: Patches) -> None:
        inner = forward_of(layer)

        def run_layer(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            unit = self.units.get(module)
            if unit is None:
                return inner(module, *args, **kwargs)
            return unit(inner, *args, **kwargs)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            state = self.current
            if state is None and name not in self._own:
                raise RecipeError(f"{name} is on another stage of the pipeline. Use run.step or run.evaluate.")
            if state is None or state.in_layer:  # It is recomputed in the backward pass, or called by another layer.
                return run_layer(module, *args, **kwargs)

            call = state.next_call
            state.next_call += 1
            if call >= len(self.plan.calls) or self.plan.calls[call] != name:
                raise _another_path(name)
            if call < state.own_calls.start:
                return self._output_of_earlier_chunk(state, call)

            state.in_layer = True
            output = run_layer(module, *args, **kwargs)
            state.in_layer = False

            ends_chunk = state.next_call == state.own_calls.stop
            for place, tensor in enumerate(tensors_in(output)):
                value = Value(call, place)
                if value in state.to_send:
                    # It is copied if more of the model runs, which could change it in place.
                    state.values[value] = tensor if ends_chunk else tensor.clone()
            if ends_chunk and state.next_call < len(self.plan.calls):
                raise _ChunkDone
            return output

        patches.set_forward(layer, forward)

    def _output_of_earlier_chunk(self, state: _Pass, call: int) -> Any:
        traced_output = state.route.trace.calls[call].output
        tensors = []
        for place, traced in enumerate(tensors_in(traced_output)):
            tensor = state.values.get(Value(call, place))
            if tensor is None:
                tensor = placeholder(traced.shape, traced.dtype, self.device)
            tensors.append(tensor.clone())  # The model may change it in place.
        return with_tensors(traced_output, tensors)


@dataclass
class MicroBatchWork:
    """What a chunk needs for one micro-batch.

    Attributes:
        route: What crosses the cuts.
        forward: Calls the model on the micro-batch. All chunks but the last use this.
        loss: Calls the model and the loss, and returns the weighted loss. The last chunk uses this.
    """

    route: Route
    forward: Callable[[], Any]
    loss: Callable[[], Tensor]


class ModelChunk(nn.Module):
    """The module of one of torch's pipeline stages.

    It never calls its `layers` or reads its `weights` directly. They are its children so that the schedules and FSDP2
    find what it trains. `weights` are those that it holds outside its layers.
    """

    def __init__(self, index: int, router: Router, layers: Iterable[nn.Module], weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.index = index
        self.router = router
        self.layers = nn.ModuleList(layers)
        self.weights = nn.ParameterList(weights)
        # It gives even a frozen chunk a backward pass.
        self.anchor = nn.Parameter(torch.zeros(1, device=router.device))
        # The runner sets these two: the current micro-batch, and a meta tensor like the message that is sent.
        self.work: MicroBatchWork | None = None
        self.message_like: Tensor = torch.empty(0)
        self.on_output: Callable[[Tensor], None] | None = None

    def forward(self, received: Tensor) -> Tensor:
        """Returns the message for the next chunk, or the loss if this is the last one."""
        work = self.work
        assert work is not None
        plan = self.router.plan
        own_calls = plan.call_range(self.index)
        values = self._unpack(received, work.route)
        link = (received[-1:] + self.anchor) * 0  # The schedules need an output that depends on the input.

        self.router.current = _Pass(work.route, own_calls, values, to_send=work.route.values[self.index + 1])
        try:
            if own_calls.stop == len(plan.calls):
                output = work.loss().float() + link
            else:
                work.forward()
                raise RecipeError(f"The model returned before its last layer. {_SAME_PATH_RULE}")
        except _ChunkDone:
            output = self._pack(values, link, work.route)
        finally:
            self.router.current = None

        if self.on_output:
            self.on_output(output)
        return output

    def _unpack(self, message: Tensor, route: Route) -> dict[Value, Tensor]:
        incoming = route.values[self.index]
        if not incoming:
            return {}
        traced = [traced_tensor(route.trace, value) for value in incoming]
        sizes = [tensor.numel() for tensor in traced]
        parts = message[: sum(sizes)].split(sizes)
        return {
            value: part.view(like.shape).to(like.dtype)
            for value, part, like in zip(incoming, parts, traced, strict=True)
        }

    def _pack(self, values: dict[Value, Tensor], link: Tensor, route: Route) -> Tensor:
        dtype = self.message_like.dtype
        parts = [values[value].flatten().to(dtype) for value in route.values[self.index + 1]]
        # All messages of a step have the size of the largest micro-batch's.
        padding = len(self.message_like) - route.elements(self.index + 1) - len(link)
        return torch.cat([*parts, F.pad(link.to(dtype), (padding, 0))])
