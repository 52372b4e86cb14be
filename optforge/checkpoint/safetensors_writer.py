"""Writes safetensors files while holding only a few of their tensors at a time.

The safetensors library wants all tensors of a file in memory. But a file's header needs only their shapes and dtypes,
and fixes where each one's bytes go. So the header is written first, and each tensor is made, written and dropped:

    [8 bytes: the header's length][JSON: {"a.weight": {"dtype", "shape", "data_offsets"}, ...}][the tensors' bytes]
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

SINGLE_FILE = "model.safetensors"
METADATA = {"format": "pt"}  # transformers expects this in the header of a safetensors file.
SHARD_BYTES = 50 * 10**9  # transformers shards at the same size.

_ALIGNMENT = 8
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class TensorSpec(NamedTuple):
    """What a header says of one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return math.prod(self.shape) * self.dtype.itemsize


class TensorGroup(NamedTuple):
    """Tensors that are made together, such as the experts of one layer. `make` gives them as `specs` has them."""

    specs: dict[str, TensorSpec]
    make: Callable[[], dict[str, Tensor]]


def write_model_files(groups: list[TensorGroup], folder: Path) -> None:
    """Writes model.safetensors, or for a large model its shards and their index, as transformers names them."""
    shards: list[list[TensorGroup]] = [[]]
    shard_bytes = 0
    total_bytes = 0
    for group in groups:
        size = sum(spec.nbytes for spec in group.specs.values())
        if shard_bytes and shard_bytes + size > SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(group)
        shard_bytes += size
        total_bytes += size
    if len(shards) == 1:
        write_file(groups, folder / SINGLE_FILE)
        return

    file_of_key: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_file(shard, folder / name)
        file_of_key |= {key: name for group in shard for key in group.specs}
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of_key}
    (folder / f"{SINGLE_FILE}.index.json").write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")


def write_file(groups: list[TensorGroup], file: Path) -> None:
    """Writes one safetensors file, and makes one group at a time."""
    specs = {key: spec for group in groups for key, spec in group.specs.items()}
    header: dict[str, Any] = {"__metadata__": METADATA}
    offsets = {}
    end = 0
    # With the widest dtypes first, every tensor is aligned to its own, so that a reader can map it without a copy.
    for key in sorted(specs, key=lambda key: -specs[key].dtype.itemsize):
        spec = specs[key]
        offsets[key] = end
        end += spec.nbytes
        header[key] = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": (offsets[key], end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)

    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        start = opened.tell()

        def write(group: TensorGroup) -> None:
            tensors = group.make()
            for key, spec in group.specs.items():
                tensor = tensors[key].detach()
                assert TensorSpec(tuple(tensor.shape), tensor.dtype) == spec, f"{key} is not as its header says."
                opened.seek(start + offsets[key])
                opened.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

        for group in groups:
            write(group)
