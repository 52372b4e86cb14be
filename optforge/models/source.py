"""What a published model's files say beside the values of its weights: their dtypes, and how the model generates.

The "source" of a model is the folder or hub repository that it was loaded from.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from optforge.checkpoint.published.quantized import commonest_dtype, quantization_of
from optforge.checkpoint.weight_files import list_weights
from optforge.errors import RecipeError
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.parallel.stored_weights import HALVES, Stored

# An export has this file if its model was trained to answer prompts.
EXPORT_NOTES = "optforge.json"


def stored_weights(name: str, revision: str | None, download: bool) -> dict[str, Stored]:
    """Lists the shape and dtype of each weight in the model's safetensors files.

    The result is empty if the model has no such files, or if they are on the hub and `download` is false.
    """
    if not (download or Path(name).is_dir()):
        return {}
    try:
        files = hub.weight_files(name, revision)
    except RecipeError:
        return {}
    stored: dict[str, Stored] = {}
    for file in files:
        stored |= list_weights(file)
    return stored


def main_dtype(stored: dict[str, Stored], config: dict[str, Any]) -> torch.dtype:
    """Returns bf16 or fp16 if most of the stored values have that dtype, and otherwise fp32.

    The dtype that `config` names is often stale, so it counts only if no weights are listed.
    """
    if stored:
        dtype = commonest_dtype(stored.values())
    else:
        # gpt-oss names no dtype, and keeps what it has not quantized in bf16.
        default = "bfloat16" if quantization_of(config) else "float32"
        dtype_name = str(config.get("dtype") or config.get("torch_dtype") or default)
        dtype = getattr(torch, dtype_name.removeprefix("torch."), None)
    return dtype if dtype is not None and dtype in HALVES else torch.float32


def note_dtypes(bundle: ModelBundle, stored: dict[str, Stored], dtype: torch.dtype) -> None:
    """Records the dtype in which the source stores each tensor, so that an export can use the same.

    A half-precision file may keep some tensors in fp32, such as its norms. If loading has rounded those to `dtype`,
    they are read again. Buffers are kept in fp32.
    """
    # A file may have the names of the base model where the model has a head on top of it, or the other way round.
    prefix = getattr(bundle.model, "base_model_prefix", "transformer") + "."
    for key, tensor in bundle.model.state_dict(keep_vars=True).items():
        if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
            continue
        found = stored.get(key) or stored.get(key.removeprefix(prefix)) or stored.get(prefix + key)
        if found is None:
            is_buffer = not isinstance(tensor, nn.Parameter)
            bundle.source.dtypes[key] = torch.float32 if is_buffer else dtype
        elif found.dtype == torch.float32 and found.shape == tensor.shape:
            bundle.source.dtypes[key] = torch.float32
            if tensor.dtype in HALVES:
                tensor.data = tensor.data.float() if tensor.is_meta else found.read().clone()
        else:
            bundle.source.dtypes[key] = dtype

    for buffer in bundle.model.buffers():
        if buffer.dtype in HALVES:
            buffer.data = buffer.data.float()


def note_generation(bundle: ModelBundle, name: str, revision: str | None, config: dict[str, Any]) -> None:
    """Records which tokens end a generated text, and whether the model was trained to answer prompts."""
    generation_config = read_json(name, "generation_config.json", revision)
    eos = generation_config.get("eos_token_id", config.get("eos_token_id"))
    if eos is None:
        eos = (config.get("text_config") or {}).get("eos_token_id")
    if eos is None:
        bundle.stop_ids = ()
    elif isinstance(eos, list):
        bundle.stop_ids = tuple(eos)
    else:
        bundle.stop_ids = (eos,)
    bundle.answers = bool(read_json(name, EXPORT_NOTES, revision).get("answers"))


def read_json(name: str, file: str, revision: str | None) -> dict[str, Any]:
    """Returns the contents of one of the model's JSON files, or an empty dict if it has no such file."""
    path = hub.fetch(name, file, revision)
    if path is None:
        return {}
    return json.loads(path.read_bytes())
