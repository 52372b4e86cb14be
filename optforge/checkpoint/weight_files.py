"""The weights in safetensors files, a checkpoint or a state dict, listed without being read."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from optforge.checkpoint.folder import checkpoints_in, is_checkpoint
from optforge.checkpoint.reader import MODEL, Checkpoint, open_best
from optforge.errors import RecipeError
from optforge.parallel.placement import Stored
from optforge.techniques.huggingface import without_peft_wrappers

Source = str | os.PathLike[str] | Mapping[str, Tensor | Stored]
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


def list_weights(source: Source) -> dict[str, Stored]:
    if isinstance(source, Mapping):
        return {
            name: Stored(tuple(value.shape), value.dtype, value.detach) if isinstance(value, Tensor) else value
            for name, value in source.items()
        }
    path = Path(source).expanduser()
    if is_checkpoint(path) or checkpoints_in(path):
        checkpoint, _ = open_best(path)
        base = checkpoint.base.files
        return over_published(checkpoint, list_weights(base) if base and Path(base).is_dir() else {})
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not files[0].exists():
        raise RecipeError(
            f"There is no .safetensors file at {path}. Pass one, a folder of them, a checkpoint or a state dict."
        )
    stored = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    part, read = opened.get_slice(name), functools.partial(_read, file, name)
                    dtype = _FLOATS.get(part.get_dtype())
                    stored[name] = Stored(tuple(part.get_shape()), dtype, read, is_quantized=dtype is None)
        except SafetensorError as error:
            raise RecipeError(f"{file} is not a whole safetensors file ({error}). Save or download it again.") from None
    return stored


def over_published(checkpoint: Checkpoint, published: dict[str, Stored]) -> dict[str, Stored]:
    """A checkpoint's weights, with those that it leaves out."""

    def read(key: str, stored: Stored | None) -> Tensor:
        if stored is None:
            raise RecipeError(
                f"The checkpoint {checkpoint.folder} leaves out frozen weights such as {key}. Pass those of "
                f"{checkpoint.base.name or 'its base'} as weights=, and then call run.load, or export it first."
            )
        return checkpoint.base.as_trained(key, stored.read())

    found = {
        name: Stored(shape, checkpoint.dtype(MODEL + name), functools.partial(checkpoint.read_full, MODEL + name))
        for name, shape in checkpoint.shapes(MODEL).items()
    }
    for key, shape in checkpoint.base.shapes.items():
        plain = without_peft_wrappers(key)
        stored = published.get(plain) or published.get(plain.partition(".")[2])
        if stored or not published:  # of tied weights, files have one
            found[key] = Stored(shape, stored.dtype if stored else None, functools.partial(read, key, stored))
    return found


def _read(file: Path, name: str) -> Tensor:
    # Opened for each tensor, so that the pages read do not stay mapped.
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)
