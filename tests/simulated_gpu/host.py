"""What the CPU needs in order to compute on the simulated GPU's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._dynamo import eval_frame

_CPU = torch.device("cpu")
_storage_at = torch._C._construct_storage_from_data_pointer


def on_host(value: Any) -> Any:
    """Turns each CUDA tensor in `value` into a CPU tensor over the same memory.

    The CPU tensor does not own that memory. So it keeps nothing alive, and torch's allocator behaves as on a GPU.
    """
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return value
        storage = value.untyped_storage()
        memory = _storage_at(storage.data_ptr(), _CPU, storage.nbytes())
        alias = torch.empty(0, dtype=value.dtype, device=_CPU)
        return alias.set_(memory, value.storage_offset(), value.shape, value.stride())
    kind = type(value)
    if kind is list or kind is tuple:
        return [on_host(item) for item in value]
    if kind is dict:
        return {key: on_host(item) for key, item in value.items()}
    if kind is torch.device:
        return _CPU
    if kind is torch.Generator:
        return None  # the CPU's default generator is seeded from it
    return value


@contextmanager
def unseen() -> Iterator[None]:
    """Hides the simulator's own operators from the program's torch function modes, dispatch modes and profiler."""
    torch.autograd._enable_record_function(False)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        torch.autograd._enable_record_function(True)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """torch.compile would otherwise trace the simulator, which is Python where a GPU has none."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
