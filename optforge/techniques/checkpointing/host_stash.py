"""checkpointing=offload: a block's inputs wait on the host.

They leave on a side stream while the block runs, and the backward pass of each block fetches those of the one before
it. A CPU has stand-ins for streams and events, so it runs the same code.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private


class _Parked:
    def __init__(self, tensor: Tensor, stream: Any, earlier: "weakref.ref[_Parked] | None") -> None:
        self.device, self.stream, self.earlier = tensor.device, stream, earlier
        self.streams = torch.get_device_module(self.device)
        self.version = private.version(tensor)
        self.on_device: Tensor | None = tensor.detach()
        self.on_host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._copy(self.on_host, self.on_device)

    def fetch(self) -> None:
        if self.on_device is None:
            self.on_device = torch.empty_like(self.on_host, device=self.device)
            self._copy(self.on_device, self.on_host)
            self.version = private.version(self.on_device)
            if self.on_device.is_cuda:  # in case no backward pass comes for it
                self.on_device.record_stream(self.stream)

    def take(self) -> Tensor | None:
        tensor, self.on_device = self.on_device, None
        self.streams.current_stream(self.device).wait_event(self.copied)
        if tensor is not None and private.version(tensor) != self.version:
            raise RecipeError("A block changes its input in place, so it cannot be recomputed. Use checkpointing=none.")
        return tensor

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self.stream.wait_stream(self.streams.current_stream(self.device))
        with self.streams.stream(self.stream), torch.no_grad():
            target.copy_(source, non_blocking=True)
        self.copied = self.stream.record_event()


class HostStash:
    """Owns the side stream, and the order in which inputs were parked."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        self._last: weakref.ref[_Parked] | None = None

    @contextmanager
    def parking(self, inputs: tuple[Any, ...]) -> Iterator[None]:
        """Masks and position tables stay, since all blocks share them."""
        tensors = [each for each in inputs if type(each) is Tensor and each.is_floating_point() and each.ndim]
        wanted = {id(t) for n, t in enumerate(tensors) if (t.requires_grad or not n) and t.layout == torch.strided}

        def park(tensor: Tensor) -> Any:
            if id(tensor) not in wanted:
                return tensor
            if self._last and (last := self._last()):
                last.take()  # its memory is freed once its copy is done
            parked = _Parked(tensor, self.stream, self._last)
            self._last = weakref.ref(parked)
            return parked

        del tensors, inputs
        with torch.autograd.graph.saved_tensors_hooks(park, _bring_back):
            yield


def _bring_back(saved: Any) -> Any:
    if not isinstance(saved, _Parked):
        return saved
    saved.fetch()
    if saved.earlier and (earlier := saved.earlier()):
        earlier.fetch()
    return saved.take()
