"""Reads what a checkpoint has pickled without running any of it.

A pickle can name any function and have it called, so a checkpoint from a stranger could run code. Our own files hold
only plain data, which torch loads with `weights_only`. DCP's index is a pickle too, and is read with a list of the few
classes that it may name.
"""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata

from optforge.checkpoint.folder import DCP_METADATA
from optforge.errors import RecipeError

_DTYPE_NAMES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_ALLOWED_NAMES_BY_MODULE = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *_DTYPE_NAMES},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # It says where the checkpoint was written, which nothing reads.
            return lambda *_: None
        if name not in _ALLOWED_NAMES_BY_MODULE.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


class RestrictedReader(FileSystemReader):
    """DCP's reader, which refuses an index that names other classes, or files outside the checkpoint's folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        file = folder / DCP_METADATA
        try:
            self._metadata: Metadata = _MetadataUnpickler(io.BytesIO(file.read_bytes())).load()
            paths = [entry.relative_path for entry in self._metadata.storage_data.values()]
            outside = [path for path in paths if Path(path).name != path]
        except Exception as error:  # A broken pickle can raise anything.
            raise RecipeError(f"{file} is not the metadata of a checkpoint ({error}). None of it was run.") from None
        if outside:
            raise RecipeError(f"{file} points outside its folder, to {outside[0]}.")

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._metadata


def dump_plain_data(value: Any, what: str) -> bytes:
    """Returns the value as a file's contents, and refuses now whatever `load_plain_data` would refuse later.

    `what` names the value in the refusal.
    """
    buffer = io.BytesIO()
    try:
        torch.save(_without_numpy_scalars(value), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise RecipeError(
            f"{what} cannot be stored safely ({_cause_of(error)}). "
            "Use tensors, numbers, text, and lists and dicts of them."
        ) from None
    return buffer.getvalue()


def load_plain_data(file: Path) -> Any:
    """Reads a file of tensors, numbers, text, and lists and dicts of them, to the host."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.PickleError, RuntimeError, EOFError) as error:
        raise RecipeError(f"{file} is not plain data ({_cause_of(error)}). None of it was run.") from None


def _cause_of(error: Exception) -> str:
    """Shortens torch's error, if possible to the name of the class that it would not load."""
    named_class = re.search(r"GLOBAL (\S+)", str(error))
    if named_class:
        return f"it holds a {named_class.group(1)}"
    opening, _, _ = str(error).partition("\n")
    return opening[:120]


def _without_numpy_scalars(value: Any) -> Any:
    """Turns NumPy's scalars into Python's. A schedule written with NumPy leaves them in the learning rates."""
    if type(value) is dict:
        return {key: _without_numpy_scalars(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_numpy_scalars(item) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    return value
