"""Lists the weights in safetensors files, a checkpoint or a state dict, without reading them."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from optforge.checkpoint.folder import checkpoints_in, is_checkpoint
from optforge.checkpoint.published.quantized import dequantized
from optforge.checkpoint.published.weights import PublishedWeights
from optforge.checkpoint.reader import MODEL, Checkpoint, open_best
from optforge.errors import RecipeError
from optforge.parallel.stored_weights import Stored
from optforge.techniques.huggingface import pretrained_parts, without_peft_wrappers

# What `weights=` takes: a safetensors file, a folder of them, a checkpoint, a folder of those, or a state dict.
Source = str | os.PathLike[str] | Mapping[str, Tensor | Stored]

_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


def list_weights(source: Source, model: nn.Module | None = None) -> dict[str, Stored]:
    """Returns the source's weights by key.

    If they are for a transformers `model`, published files are dequantized, renamed and merged as that needs them.
    """
    if isinstance(source, Mapping):
        return {
            key: Stored(tuple(value.shape), value.dtype, value.detach) if isinstance(value, Tensor) else value
            for key, value in source.items()
        }

    path = Path(source).expanduser()
    if is_checkpoint(path) or checkpoints_in(path):
        checkpoint, _is_best = open_best(path)
        base_files = checkpoint.base.files
        published = list_weights(base_files, model) if base_files and Path(base_files).is_dir() else {}
        return over_published(checkpoint, published)

    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not files[0].exists():
        raise RecipeError(
            f"There is no .safetensors file at {path}. Pass one, a folder of them, a checkpoint or a state dict."
        )
    weights = {}
    for file in files:
        weights.update(_list_safetensors(file))
    parts = [] if model is None else pretrained_parts(model)
    if not parts:
        return weights

    config_file = files[0].with_name("config.json")
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    reader = PublishedWeights(parts[0], dequantized(weights, config))
    # The other keys may be those of the user's own layers around the transformers model.
    return {key: reader.in_files[key] for key in reader.unused} | reader.weights


def over_published(checkpoint: Checkpoint, published: dict[str, Stored]) -> dict[str, Stored]:
    """Returns a checkpoint's weights, with those that it leaves out taken from the `published` ones of its base.

    If `published` is empty they are listed all the same, and reading one is refused with the fix.
    """
    weights = {}
    for key, shape in checkpoint.shapes(MODEL).items():
        read = functools.partial(checkpoint.read_full, MODEL + key)
        weights[key] = Stored(shape, checkpoint.dtype(MODEL + key), read)

    for key, shape in checkpoint.base.shapes.items():
        plain_key = without_peft_wrappers(key)
        _, _, key_in_base_model = plain_key.partition(".")
        in_files = published.get(plain_key) or published.get(key_in_base_model)
        if published and not in_files:  # The files have a tied weight under only one of its keys.
            continue
        read = functools.partial(_read_base_weight, checkpoint, key, in_files)
        weights[key] = Stored(shape, in_files.dtype if in_files else None, read)
    return weights


def _read_base_weight(checkpoint: Checkpoint, key: str, published: Stored | None) -> Tensor:
    if published is None:
        raise RecipeError(
            f"The checkpoint {checkpoint.folder} leaves out frozen weights such as {key}. Pass those of "
            f"{checkpoint.base.name or 'its base'} as weights=, and then call run.load, or export it first."
        )
    return checkpoint.base.as_trained(key, published.read())


def _list_safetensors(file: Path) -> dict[str, Stored]:
    weights = {}
    try:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                header = opened.get_slice(key)
                dtype = _FLOAT_DTYPES.get(header.get_dtype())
                read = functools.partial(_read_safetensor, file, key)
                weights[key] = Stored(tuple(header.get_shape()), dtype, read, dtype is None, header.get_dtype())
    except SafetensorError as error:
        raise RecipeError(f"{file} is not a whole safetensors file ({error}). Save or download it again.") from None
    return weights


def _read_safetensor(file: Path, key: str) -> Tensor:
    # The file is opened for each tensor, so that the pages that were read do not stay mapped.
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)
