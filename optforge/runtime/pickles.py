"""Loads what another process has pickled, with its CUDA tensors on this process's own device.

A pickled tensor remembers the index of its GPU. Loaded as it is, rank 0's tensor would land on rank 0's GPU in every
process, and each process would also open a CUDA context of several hundred MB there.

torch pickles a tensor's memory as a call of the private `torch.storage._load_from_bytes`, which has no `map_location`.
The unpickler here puts a function that has one in its place. Everything else is pickle's own work, so parameters,
views and tied weights come back as they were. tests/runtime/test_world.py fails if torch renames that function.
"""

import functools
import io
import pickle
from typing import Any

import torch


def unpickle(data: bytes, device: torch.device) -> Any:
    """Loads a pickle. Tensors that were on any GPU arrive on `device`, and those that were on the host stay there."""
    return _Unpickler(data, device).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self.device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            # A bound method would make a cycle through the memo, which would keep the tensors alive.
            return functools.partial(_load_storage, self.device)
        return super().find_class(module, name)


def _load_storage(device: torch.device, data: bytes) -> Any:
    def restore(storage: Any, location: str) -> Any:
        if location.startswith("cuda"):
            location = str(device)
        return torch.serialization.default_restore_location(storage, location)

    return torch.load(io.BytesIO(data), map_location=restore, weights_only=True)
