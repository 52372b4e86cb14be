"""One chunk of the model, as a module from the flat tensor that it receives to the flat tensor that it sends."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.parallel.pipeline.split import Split, Value, crossing, like, weights_read
from optforge.parallel.placement import nothing
from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.patches import Patches, forward_of
from optforge.tracing.layers import LayerTrace

_OTHER_PATH = "A pipeline needs the same layers to run for every batch, in training and in evaluation."


class Route:
    """What crosses each cut, for micro-batches of one shape."""

    def __init__(self, trace: LayerTrace, plan: Split) -> None:
        if (names := tuple(call.name for call in trace.calls)) != plan.calls:
            odd = next((new or old) for new, old in zip((*names, ""), (*plan.calls, ""), strict=False) if new != old)
            raise RecipeError(f"This batch takes another path through the model, at {odd}. {_OTHER_PATH}")
        for chunk, held in enumerate(plan.weights):
            if absent := weights_read(trace, *plan.bounds[chunk : chunk + 2]) - held:
                raise RecipeError(f"This batch uses {min(absent)} on a stage that does not hold it. {_OTHER_PATH}")
        self.trace = trace
        self.values = [[], *(crossing(trace, cut) for cut in plan.bounds[1:-1]), []]  # into each chunk

    def elements(self, chunk: int) -> int:
        return sum(like(self.trace, value).numel() for value in self.values[chunk])

    def dtype(self, chunk: int) -> torch.dtype:
        dtypes = [like(self.trace, value).dtype for value in self.values[chunk]]
        return functools.reduce(torch.promote_types, dtypes or [torch.float32])


class _ChunkDone(BaseException):
    """Leaves the model's forward method. No `except Exception` of its own can catch this."""


@dataclass
class _Pass:
    route: Route
    first: int
    end: int
    values: dict[Value, Tensor]  # those received, and then those to send
    wanted: list[Value]
    position: int = 0
    in_layer: bool = False


class Gathered(nn.Module):
    """What FSDP wraps in place of a layer, so that its hooks run only when the layer really does."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(self.layer, *args, **kwargs)


class Router:
    """Stands in front of every layer, and decides whether it runs."""

    def __init__(self, model: nn.Module, plan: Split, own: set[str], device: torch.device, patches: Patches) -> None:
        self.plan, self.own, self.device = plan, own, device
        self.gathered: dict[nn.Module, Gathered] = {}
        self.current: _Pass | None = None
        for name in set(plan.calls):
            self._intercept(name, model.get_submodule(name), patches)

    def _intercept(self, name: str, layer: nn.Module, patches: Patches) -> None:
        inner = forward_of(layer)

        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            unit = self.gathered.get(module)
            return inner(module, *args, **kwargs) if unit is None else unit(inner, *args, **kwargs)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            state = self.current
            if state is None and name not in self.own:
                raise RecipeError(f"{name} is on another stage of the pipeline. Use run.step or run.evaluate.")
            if state is None or state.in_layer:  # recomputed in the backward pass, or called by another layer
                return run(module, *args, **kwargs)
            index, state.position = state.position, state.position + 1
            if self.plan.calls[index : index + 1] != (name,):
                raise RecipeError(f"This batch takes another path through the model, at {name}. {_OTHER_PATH}")
            if index < state.first:
                return self._received(state, index)
            state.in_layer = True
            output = run(module, *args, **kwargs)
            state.in_layer = False
            for place, tensor in enumerate(tensors_in(output)):
                if (index, place) in state.wanted:  # a copy, if the code that follows could change it in place
                    state.values[index, place] = tensor if state.position == state.end else tensor.clone()
            if state.position == state.end < len(self.plan.calls):
                raise _ChunkDone
            return output

        patches.set_forward(layer, forward)

    def _received(self, state: _Pass, index: int) -> Any:
        output = state.route.trace.calls[index].output
        values = (
            state.values.get((index, place), nothing(tensor.shape, tensor.dtype, self.device)).clone()
            for place, tensor in enumerate(tensors_in(output))
        )
        return with_tensors(output, values)


@dataclass
class MicroBatchWork:
    """What a chunk needs for one micro-batch."""

    route: Route
    forward: Callable[[], Any]
    loss: Callable[[], Tensor]


class ModelChunk(nn.Module):
    def __init__(self, index: int, router: Router, layers: Iterable[nn.Module], weights: Iterable[Tensor]) -> None:
        """The schedules and FSDP find what the chunk trains through `layers`, and the rest through `weights`."""
        super().__init__()
        self.index, self.router = index, router
        self.layers, self.weights = nn.ModuleList(layers), nn.ParameterList(weights)
        self.anchor = nn.Parameter(torch.zeros(1, device=router.device))  # gives even a frozen chunk a backward pass
        self.work: Any = None
        self.sends: Tensor = torch.empty(0)  # on meta: the size and dtype of what it sends
        self.on_output: Callable[[Tensor], None] | None = None

    def forward(self, received: Tensor) -> Tensor:
        route, bounds = self.work.route, self.router.plan.bounds
        incoming, outgoing = route.values[self.index : self.index + 2]
        likes = [like(route.trace, value) for value in incoming]
        parts = received[: route.elements(self.index)].split([each.numel() for each in likes]) if likes else ()
        values = {v: part.view(each.shape).to(each.dtype) for v, part, each in zip(incoming, parts, likes, strict=True)}
        link = (received[-1:] + self.anchor) * 0  # so that the output always depends on the input
        self.router.current = _Pass(route, bounds[self.index], bounds[self.index + 1], values, outgoing)
        try:
            if bounds[self.index + 1] == bounds[-1]:
                output = self.work.loss().float() + link
            else:
                self.work.forward()
                raise RecipeError(f"The model returned before its last layer. {_OTHER_PATH}")
        except _ChunkDone:
            flat = [values[value].flatten().to(self.sends.dtype) for value in outgoing]
            padding = len(self.sends) - route.elements(self.index + 1) - 1  # micro-batches differ in size
            output = torch.cat([*flat, F.pad(link.to(self.sends.dtype), (padding, 0))])
        finally:
            self.router.current = None
        if self.on_output:
            self.on_output(output)
        return output
