"""checkpointing=offload: the inputs that a checkpointed block saves wait in host memory.

The copies run on a side stream, so they overlap the computation. With three blocks:

    forward    block 0 runs while its input goes to the host, and so do blocks 1 and 2.
               As each input is saved, the one before it is freed on the device. The last one stays.
    backward   block 2 is recomputed while the input of block 1 comes back, and block 1 while that of block 0 does.

So the device holds two blocks' inputs at most, however deep the model is. A CPU has stand-ins for streams and events,
so it runs the same code.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private


class _OffloadedTensor:
    """One saved input. It starts its copy to the host as it is made.

    Attributes:
        previous: The input that was saved before this one, which the backward pass will need next.
        on_device: The tensor, for as long as the device holds it.
    """

    def __init__(self, tensor: Tensor, stream: Any, previous: "weakref.ref[_OffloadedTensor] | None") -> None:
        self.previous = previous
        self.on_device: Tensor | None = tensor.detach()
        self._device = tensor.device
        self._device_module = torch.get_device_module(tensor.device)
        self._stream = stream
        self._version = private.version(tensor)
        self._on_host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._copy(self._on_host, self.on_device)

    def prefetch(self) -> None:
        """Starts the copy back to the device, unless the tensor is there."""
        if self.on_device is not None:
            return
        self.on_device = torch.empty_like(self._on_host, device=self._device)
        self._copy(self.on_device, self._on_host)
        self._version = private.version(self.on_device)
        if self.on_device.is_cuda:
            # If no backward pass comes for the tensor, its memory must not be reused while the copy still runs.
            self.on_device.record_stream(self._stream)

    def take(self) -> Tensor | None:
        """Makes the current stream wait for the latest copy, and gives up the tensor on the device."""
        tensor = self.on_device
        self.on_device = None
        self._device_module.current_stream(self._device).wait_event(self._copy_done)
        if tensor is not None and private.version(tensor) != self._version:
            raise RecipeError("A block changes its input in place, so it cannot be recomputed. Use checkpointing=none.")
        return tensor

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._stream.wait_stream(self._device_module.current_stream(self._device))
        with self._device_module.stream(self._stream), torch.no_grad():
            target.copy_(source, non_blocking=True)
        self._copy_done = self._stream.record_event()


class InputOffloader:
    """Serves all the blocks of one model. It owns the side stream, and knows which input was saved last."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        self._latest: weakref.ref[_OffloadedTensor] | None = None

    @contextmanager
    def offloading(self, inputs: tuple[Any, ...]) -> Iterator[None]:
        """Offloads the activations among a block's `inputs` when autograd saves them."""
        activation_ids = _activation_ids(inputs)
        del inputs  # This generator must not keep them alive.

        def offload(tensor: Tensor) -> Tensor | _OffloadedTensor:
            if id(tensor) not in activation_ids:
                return tensor
            latest = _alive(self._latest)
            if latest is not None:
                latest.take()  # This frees its memory on the device, once its copy is done.
            offloaded = _OffloadedTensor(tensor, self._stream, self._latest)
            self._latest = weakref.ref(offloaded)
            return offloaded

        with torch.autograd.graph.saved_tensors_hooks(offload, _bring_back):
            yield


def _activation_ids(inputs: tuple[Any, ...]) -> set[int]:
    """Returns the ids of the first float tensor and of those that need a gradient.

    The other inputs are masks and position tables. All blocks share those, so offloading them would free nothing.
    """
    floats = [each for each in inputs if type(each) is Tensor and each.is_floating_point() and each.ndim > 0]
    ids = set()
    for index, tensor in enumerate(floats):
        if (index == 0 or tensor.requires_grad) and tensor.layout == torch.strided:
            ids.add(id(tensor))
    return ids


def _bring_back(saved: Any) -> Any:
    if not isinstance(saved, _OffloadedTensor):
        return saved
    saved.prefetch()
    previous = _alive(saved.previous)
    if previous is not None:
        previous.prefetch()
    return saved.take()


def _alive(reference: "weakref.ref[_OffloadedTensor] | None") -> _OffloadedTensor | None:
    return None if reference is None else reference()
