"""What a published model's files say beside its weights' values: their dtypes, and how it generates."""

import json
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from optforge.checkpoint.weight_files import list_weights
from optforge.errors import RecipeError
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.parallel.placement import HALVES, Stored

EXPORT_NOTES = "optforge.json"


def stored_weights(name: str, revision: str | None, download: bool) -> dict[str, Stored]:
    """Empty if the weights are not at hand, or not in safetensors."""
    files = []
    if download or Path(name).is_dir():
        with suppress(RecipeError):
            files = hub.weight_files(name, revision)
    return {key: stored for file in files for key, stored in list_weights(file).items()}


def main_dtype(stored: dict[str, Stored], config: dict[str, Any]) -> torch.dtype:
    """The dtype of most of the weights. A config's word is taken only without them, since it is often stale."""
    elements = Counter[Any]()
    for weight in stored.values():
        elements[weight.dtype] += math.prod(weight.shape) if weight.dtype else 0
    named = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    dtype = elements.most_common(1)[0][0] if elements else getattr(torch, named, None)
    return dtype if dtype in HALVES and not config.get("quantization_config") else torch.float32


def note_dtypes(bundle: ModelBundle, stored: dict[str, Stored], dtype: torch.dtype) -> None:
    """A half-precision file may keep some tensors in fp32. Those get their precision back, and buffers stay wide."""
    prefix = f"{getattr(bundle.model, 'base_model_prefix', 'transformer')}."
    for key, tensor in bundle.model.state_dict(keep_vars=True).items():
        if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
            continue
        found = stored.get(key) or stored.get(key.removeprefix(prefix)) or stored.get(prefix + key)
        is_wide = found is not None and found.dtype == torch.float32 and found.shape == tensor.shape
        if is_wide or (found is None and not isinstance(tensor, nn.Parameter)):
            bundle.source.dtypes[key] = torch.float32
        else:
            bundle.source.dtypes[key] = dtype
        if found and is_wide and tensor.dtype in HALVES:
            tensor.data = tensor.data.float() if tensor.is_meta else found.read().clone()
    for buffer in bundle.model.buffers():
        if buffer.dtype in HALVES:
            buffer.data = buffer.data.float()


def note_generation(bundle: ModelBundle, name: str, revision: str | None, config: dict[str, Any]) -> None:
    ends = read_json(name, "generation_config.json", revision).get("eos_token_id", config.get("eos_token_id"))
    bundle.stop_ids = tuple(ends if isinstance(ends, list) else [] if ends is None else [ends])
    bundle.answers = bool(read_json(name, EXPORT_NOTES, revision).get("answers"))


def read_json(name: str, file: str, revision: str | None) -> dict[str, Any]:
    found = hub.fetch(name, file, revision)
    return json.loads(found.read_text(encoding="utf-8-sig")) if found else {}
