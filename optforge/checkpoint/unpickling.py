"""Reads what a checkpoint has pickled without running any of it."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata

from optforge.errors import RecipeError

_DCP = "torch.distributed.checkpoint"
_ALLOWED = {
    f"{_DCP}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # where it was written, which nothing reads
            return lambda *_: None
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


class RestrictedReader(FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        file = folder / ".metadata"
        try:
            self._metadata: Metadata = _MetadataUnpickler(io.BytesIO(file.read_bytes())).load()
            outside = [i for i in self._metadata.storage_data.values() if Path(i.relative_path).name != i.relative_path]
        except Exception as error:  # a broken pickle can raise anything
            raise RecipeError(f"{file} is not the metadata of a checkpoint ({error}). None of it was run.") from None
        if outside:
            raise RecipeError(f"{file} points outside its folder, to {outside[0].relative_path}.")

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._metadata


def pack(value: Any, what: str) -> bytes:
    """Refuses now whatever `unpack` would refuse later."""
    buffer = io.BytesIO()
    try:
        torch.save(_without_numpy_scalars(value), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise RecipeError(
            f"{what} cannot be stored safely ({_culprit(error)}). "
            "Use tensors, numbers, text, and lists and dicts of them."
        ) from None
    return buffer.getvalue()


def unpack(file: Path) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.PickleError, RuntimeError, EOFError) as error:
        raise RecipeError(f"{file} is not plain data ({_culprit(error)}). None of it was run.") from None


def _culprit(error: Exception) -> str:
    found = re.search(r"GLOBAL (\S+)", str(error))
    return f"it holds a {found[1]}" if found else str(error).partition("\n")[0][:120]


def _without_numpy_scalars(value: Any) -> Any:
    """A schedule written with NumPy leaves them in the learning rates."""
    if type(value) is dict:
        return {key: _without_numpy_scalars(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value
