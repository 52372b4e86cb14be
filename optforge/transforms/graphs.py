"""Turns a function of tensors into CUDA graphs, one for each shape that it is called with."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError, first_line
from optforge.runtime.trees import as_arguments, layout, map_tensors, tensors_in

_MOST_GRAPHS = 8


class CudaRecorder:
    """All that touches CUDA, so that a test can put a CPU recorder in its place."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise RecipeError(f"A CUDA graph needs a model on a CUDA GPU, and this one is on {device}. Move it there.")
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()  # shared: outputs are copied out before the next replay

    def warm_up(self, function: Callable[[], Any]) -> Any:
        """Libraries set themselves up for each stream, so warm up on the one that will be captured."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            output = function()
        current.wait_stream(self.stream)
        return output

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Runs nothing. Returns the replay, and the output that each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        # thread_local: a data loader's pinning thread may call CUDA meanwhile.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            output = function()
        return graph.replay, output


class Graphs:
    """The first calls with each shape run as they are, and do real work, so there is no warm-up to undo."""

    def __init__(self, function: Callable[[Any], Any], device: torch.device, warm_up_calls: int = 2) -> None:
        self.function, self.device, self.warm_up_calls = function, device, warm_up_calls
        self.recorder = CudaRecorder(device)
        self.replays = 0
        self.captured: dict[Hashable, tuple[Any, Callable[[], None], Any]] = {}
        self._calls: Counter[Hashable] = Counter()

    def __call__(self, inputs: Any, settings: Hashable = None) -> Any:
        """`settings` stands for the Python values that the function reads, which a graph would freeze."""
        key = layout(inputs), settings
        if key not in self.captured:
            self._calls[key] += 1
            static = map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True, copy=True), inputs)
            full = len(self.captured) >= _MOST_GRAPHS
            if full and self._calls[key] == self.warm_up_calls + 1:
                warnings.warn(f"{_MOST_GRAPHS} shapes are captured; further ones run without a graph.", stacklevel=2)
            if full or self._calls[key] <= self.warm_up_calls:
                return map_tensors(torch.clone, self.recorder.warm_up(lambda: self.function(static)))
            self.captured[key] = (static, *self._capture(static))
        static, replay, output = self.captured[key]
        for destination, source in zip(tensors_in(static), tensors_in(inputs), strict=True):
            destination.copy_(source, non_blocking=True)
        replay()
        self.replays += 1
        return map_tensors(torch.clone, output)

    def forget(self) -> None:
        self.recorder = CudaRecorder(self.device)  # a memory pool ends with its last graph
        self.captured.clear()
        self._calls.clear()

    def _capture(self, static: Any) -> tuple[Callable[[], None], Any]:
        try:
            return self.recorder.capture(lambda: self.function(static))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RecipeError(
                f"This cannot be captured in a CUDA graph: {first_line(error.__context__ or error)}\n"
                "A graph cannot read a tensor on the host (.item(), `if tensor`) or have shapes that depend on values. "
                "Remove that from the model and the loss, or use cuda_graphs=none."
            ) from error


def graphed(model: nn.Module, sample: Any) -> Callable[..., Any]:
    """A callable that runs `model` in evaluation mode, without gradients, as a CUDA graph.

    `sample` is a tensor, a tuple of arguments or a mapping of keyword arguments. Other shapes get graphs of their own.
    """
    args, kwargs = as_arguments(sample)
    anchor = next(iter([*model.parameters(), *model.buffers(), *tensors_in(sample)]))
    kind = anchor.device.type

    def infer(inputs: Any) -> Any:
        modes = {module: module.training for module in model.modules()}
        autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)
        try:
            with torch.no_grad(), autocast:
                return model.eval()(*inputs[0], **inputs[1])
        finally:
            for module, training in modes.items():
                module.training = training

    graphs = Graphs(infer, anchor.device)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return graphs((args, kwargs), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))

    for _ in range(graphs.warm_up_calls + 1):
        call(*args, **kwargs)
    return call
