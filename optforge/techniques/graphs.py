"""Turns a function of tensors into CUDA graphs, one for each shape that it is called with."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError, first_line
from optforge.runtime.capture import held_bytes, leave_failed_capture, noting_waits, spare_bytes
from optforge.runtime.trees import as_arguments, map_tensors, signature_of, tensors_in
from optforge.techniques.attention.masks import as_if_capturing, avoid_mask_reads
from optforge.techniques.patches import Patches
from optforge.techniques.technique import Technique, Transformed

_MOST_GRAPHS = 8


def _apply(target: Transformed) -> None:
    """The run itself captures its step, once it has one."""
    if target.recipe.cuda_graphs.is_on and target.optimizer:
        check_capturable(target.optimizer, bool(target.recipe.fusion.optimizer))


def check_capturable(optimizer: torch.optim.Optimizer, will_fuse: bool) -> None:
    is_sgd = type(optimizer) is torch.optim.SGD
    if is_sgd and (will_fuse or optimizer.defaults.get("fused")):
        return
    if "capturable" not in optimizer.defaults:
        fix = "Use fusion.optimizer=true" if is_sgd else "Use an optimizer with a `capturable` option, such as AdamW"
        raise RecipeError(
            f"cuda_graphs=step would freeze the learning rate and step count of {type(optimizer).__name__}. "
            f"{fix}, or cuda_graphs=none."
        )


CUDA_GRAPHS = Technique("cuda_graphs", _apply, lambda traced, own, _: replace(traced, uses_host=not own.is_on))


class Graphs:
    """The first calls with each shape run as they are, and do real work, so there is no warm-up to undo."""

    def __init__(self, function: Callable[[Any], Any], device: torch.device, warm_up_calls: int = 2) -> None:
        if device.type != "cuda":
            raise RecipeError(f"A CUDA graph needs a model on a CUDA GPU, and this one is on {device}. Move it there.")
        self.function = function
        self.device = device
        self.warm_up_calls = warm_up_calls
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()  # the graphs share it: outputs are copied out after each replay
        self.replays = 0
        self.captured: dict[Hashable, tuple[Any, Callable[[], None], Any]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._waited: dict[Hashable, str] = {}  # where the latest warm-up waited for the GPU
        self._pool_bytes = 0

    def __call__(self, inputs: Any, settings: Hashable = None) -> Any:
        """`settings` stands for the Python values that the function reads, which a graph would freeze."""
        key = signature_of(inputs), settings
        if key not in self.captured:
            self._calls[key] += 1
            static = map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True, copy=True), inputs)
            full = len(self.captured) >= _MOST_GRAPHS
            if full and self._calls[key] == self.warm_up_calls + 1:
                warnings.warn(f"{_MOST_GRAPHS} shapes are captured; further ones run without a graph.", stacklevel=2)
            if key in self._waited and self._calls[key] > self.warm_up_calls + 1:
                raise _refusal(f"it waits for the GPU at {self._waited[key]}.")
            # One more warm-up tells a wait at set-up, such as a kernel's tuning, from one in every call.
            if full or self._calls[key] <= self.warm_up_calls or key in self._waited:
                return self._warm_up(key, static)
            self.captured[key] = (static, *self._capture(static))
        static, replay, output = self.captured[key]
        for destination, source in zip(tensors_in(static), tensors_in(inputs), strict=True):
            destination.copy_(source, non_blocking=True)
        replay()
        self.replays += 1
        return map_tensors(torch.clone, output)

    def make_room(self, inputs: Any = None) -> None:
        """Before work that no graph holds, which cannot use their memory. Graphs that go are captured again."""
        if not self.captured:
            return
        largest = max(_elements(static) for static, *_ in self.captured.values())
        if spare_bytes(self.device, self._pool_bytes) < self._pool_bytes * max(1, _elements(inputs) / max(1, largest)):
            self._release()

    def forget(self) -> None:
        self._release()
        self._calls.clear()

    def _release(self) -> None:
        self.captured.clear()
        self._pool = torch.cuda.graph_pool_handle()  # a memory pool ends with its last graph
        self._pool_bytes = 0

    def _warm_up(self, key: Hashable, static: Any) -> Any:
        """Libraries set themselves up for each stream, so this runs on the one that will be captured."""
        self.make_room(static)
        current_stream = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current_stream)
        with as_if_capturing(), noting_waits() as waits, torch.cuda.stream(self._stream):
            output = self.function(static)
        current_stream.wait_stream(self._stream)
        self._waited.pop(key, None)
        if waits:
            self._waited[key] = waits[0]
        return map_tensors(torch.clone, output)

    def _capture(self, static: Any) -> tuple[Callable[[], None], Any]:
        """Runs nothing. Returns the replay, and the output that each replay overwrites."""
        before = held_bytes(self.device)
        graph = torch.cuda.CUDAGraph()
        # The mode is thread_local because a data loader's pinning thread may call CUDA meanwhile.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        # A failed capture does not give the current stream back, so this context does.
        restoring_stream = torch.cuda.stream(torch.cuda.current_stream(self.device))
        try:
            with as_if_capturing(), restoring_stream, capturing:
                output = self.function(static)
        except RuntimeError as error:
            leave_failed_capture(self.device, self._pool)
            self._release()
            cause = error.__context__ or error  # ending a broken capture raises a second error
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            raise _refusal(first_line(cause)) from error
        self._pool_bytes += max(0, held_bytes(self.device) - before)
        return graph.replay, output


def _elements(inputs: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(inputs))


def _refusal(cause: str) -> RecipeError:
    return RecipeError(
        f"This cannot be captured in a CUDA graph: {cause}\n"
        "A graph cannot read a tensor on the host (.item(), `if tensor`), copy one from the host (torch.tensor(x, "
        "device=...), where torch.full would do) or have shapes that depend on values. "
        "Remove that from the model and the loss, or use cuda_graphs=none."
    )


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
            with torch.no_grad(), autocast, Patches() as patches:
                avoid_mask_reads(model, False, patches)
                with patches.in_scope():
                    return model.eval()(*inputs[0], **inputs[1])
        finally:
            for module, training in modes.items():
                module.training = training

    graphs = Graphs(infer, anchor.device)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return graphs((args, kwargs), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))

    while not graphs.captured:
        call(*args, **kwargs)
    return call
