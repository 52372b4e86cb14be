"""Stands in for CUDA graphs on a CPU.

A capture records the operators and leaves memory as it was. A replay runs them again on the same storage, with every
Python value frozen, and no Python code of the step. Reading a tensor on the host during capture is an error, and so is
copying one from the host. As on a GPU, `torch.cuda.is_current_stream_capturing()` is true meanwhile.
"""

import warnings
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from optforge.runtime import private
from optforge.runtime.trees import tensors_in

_HOST_READS = {
    torch.Tensor.tolist,
    torch.Tensor.numpy,
    torch.Tensor.item,
    torch.Tensor.__bool__,
    torch.Tensor.__float__,
    torch.Tensor.__int__,
    torch.Tensor.__index__,
    torch.Tensor.__contains__,
}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _HOST_READS or (func is torch.tensor and "device" in kwargs and args[0] != []):
            self.found(func)
        return func(*args, **kwargs)

    def found(self, func):
        raise RuntimeError(f"operation not permitted when stream is capturing: {func.__name__}")


class _WarnsOfHostReads(NoHostReads):
    def found(self, func):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)


class _Recording(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        by_mask = torch.bool in {tensor.dtype for tensor in tensors_in(args[1:2])}
        plain_indexing = func.name().startswith("aten::index") and not by_mask
        if _WAITING_TAGS & set(func.tags) and not plain_indexing:
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}")
        undeclared = args[3:5] if "native_batch_norm" in func.name() else ()  # its schema hides that it writes these
        for tensor in tensors_in((private.written_arguments(func, args, kwargs), undeclared)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        output = func(*args, **kwargs)
        if func.namespace in ("aten", "optforge") and torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, *_pinned((args, kwargs, output))))
        return output


def _pinned(value):
    """Aliases, as a graph holds addresses: they stay put when a tensor object is pointed elsewhere."""
    if isinstance(value, tuple | list):
        return [_pinned(item) for item in value]
    if isinstance(value, dict):
        return {key: _pinned(item) for key, item in value.items()}
    return value.detach() if isinstance(value, torch.Tensor) else value


def _capture_flag():
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)


class CpuRecorder:
    def __init__(self, device):
        pass

    def warm_up(self, function):
        return function()

    def capture(self, function):
        recording, random_state = _Recording(), torch.get_rng_state()
        try:
            with NoHostReads(), recording, _capture_flag():
                output = function()
        finally:
            for storage, content in recording.before.values():
                storage.copy_(content)
            torch.set_rng_state(random_state)

        def replay():
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for func, args, kwargs, recorded in recording.operations:
                    for destination, source in zip(
                        tensors_in(recorded), tensors_in(func(*args, **kwargs)), strict=False
                    ):
                        if destination.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
                            destination.copy_(source)

        return replay, output


class WatchfulCpuRecorder(CpuRecorder):
    """Also warns of host reads in a warm-up, as CUDA's sync debug mode does."""

    def warm_up(self, function):
        with _WarnsOfHostReads():
            return function()


class FlaggingCpuRecorder(CpuRecorder):
    """For compiled code, whose kernels cannot be recorded: a capture runs under the flag, and a replay does nothing."""

    def capture(self, function):
        with _capture_flag():
            return lambda: None, function()
