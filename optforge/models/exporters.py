"""Writes a model in the forms that other tools load.

export/model.safetensors   the state dict, for `model.load_state_dict`
export/labels.json         the class names, for a classifier that has them
export/pretrained/         for `from_pretrained` or `timm.create_model`, if the model has such a form
"""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.models.bundle import ModelBundle
from optforge.models.classes import class_names
from optforge.models.gpt import Gpt
from optforge.models.gpt2 import gpt2_config, gpt2_weights
from optforge.models.source import EXPORT_NOTES
from optforge.models.source_files import copy_other_files, keep_config_keys

if TYPE_CHECKING:
    from transformers import PreTrainedModel

METADATA = {"format": "pt"}  # transformers expects this in the header of a safetensors file.
_CONFIG_KEYS_OF_THE_HEAD = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


def export_full(bundle: ModelBundle, folder: Path, dtype: torch.dtype | None) -> dict[str, str]:
    """Writes the model in every form that it has, and returns the path of each within `folder`.

    With no `dtype`, each weight gets the one in which its source stores it.
    """
    set_dtypes(bundle, dtype)
    save_plain(bundle, folder)
    written = {"weights": "model.safetensors"}
    if save_pretrained(bundle, folder / "pretrained"):
        written["pretrained"] = "pretrained"
    return written


def set_dtypes(bundle: ModelBundle, dtype: torch.dtype | None) -> None:
    """Casts the model in place to `dtype`, or with None to the dtypes of its source. Buffers in fp32 stay so."""
    for name, tensor in bundle.model.state_dict(keep_vars=True).items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            continue
        source_dtype = bundle.source.dtypes.get(name, tensor.dtype)
        is_fp32_buffer = source_dtype == torch.float32 and not isinstance(tensor, nn.Parameter)
        wanted = source_dtype if dtype is None or is_fp32_buffer else dtype
        cast = tensor.data.to(wanted)
        if wanted == torch.float16 and (cast.isinf() & tensor.isfinite()).any():
            raise RecipeError(f"{name} has values past the range of fp16. Use export.dtype=bf16 or fp32.")
        tensor.data = cast


def save_plain(bundle: ModelBundle, folder: Path) -> None:
    """Writes the state dict, and the class names of a classifier."""
    folder.mkdir(exist_ok=True)
    save_file(without_shared_memory(bundle.model.state_dict()), folder / "model.safetensors", METADATA)
    if bundle.interface.objective in ("classification", "image") and bundle.interface.class_ids:
        write_json(folder / "labels.json", class_names(bundle))


def save_pretrained(bundle: ModelBundle, folder: Path) -> bool:
    """Writes the folder that transformers or timm loads, and returns whether the model has such a form."""
    model = bundle.model
    if isinstance(model, Gpt):
        _save_as_gpt2(model, bundle, folder)
    elif hasattr(model, "save_pretrained"):
        _save_transformers(model, bundle, folder)
    elif hasattr(model, "pretrained_cfg"):
        _save_timm(bundle, folder)
    else:
        return False
    save_tokenizer(bundle, folder)

    source = bundle.source
    if source.location:
        changed_keys = list(source.changed_keys)
        if source.new:
            # A new head has other classes, whatever the source's config says of them.
            changed_keys += _CONFIG_KEYS_OF_THE_HEAD
        keep_config_keys(source.config, changed_keys, folder / "config.json")
        name, revision = source.location
        copy_other_files(name, revision, folder, source.has_own_tokenizer)
    return True


def save_tokenizer(bundle: ModelBundle, folder: Path) -> None:
    """Writes the tokenizer, and a note if the model was trained to answer prompts."""
    if bundle.interface.tokenizer is not None:
        try:
            tokenizer = bundle.interface.tokenizer()
        except RecipeError as error:  # A model can train without a tokenizer, on data=tokens.
            warnings.warn(f"The export has no tokenizer: {first_line(error)}", stacklevel=2)
            return
        tokenizer.save(folder)
    if bundle.answers:
        write_json(folder / EXPORT_NOTES, {"answers": True})


def save_generation_config(bundle: ModelBundle, folder: Path) -> None:
    """Writes generation_config.json for a model that generates, with the bundle's stop tokens.

    It is written as plain JSON, since transformers refuses to save some settings that it loads.
    """
    config = getattr(bundle.model, "generation_config", None)
    generates = bundle.interface.objective in ("causal", "seq2seq")
    if not generates or not (config or bundle.stop_ids):
        return
    settings = json.loads(config.to_json_string()) if config else {}
    if len(bundle.stop_ids) > 1:
        settings["eos_token_id"] = list(bundle.stop_ids)
    elif bundle.stop_ids:
        settings["eos_token_id"] = bundle.stop_ids[0]
    # With this key, transformers would let the model's config overrule the file.
    settings.pop("_from_model_config", None)
    write_json(folder / "generation_config.json", settings)


def without_shared_memory(state: dict[str, Any]) -> dict[str, Tensor]:
    """Returns a state dict that safetensors can store, with a copy for each further key of a tied weight.

    The keys are all kept, because a strict `load_state_dict` wants every one of them.
    """
    seen_addresses = set()
    tensors = {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise RecipeError(f"{key} is no tensor, so safetensors cannot hold it. Use run.load and run.state_dict.")
        address = value.untyped_storage().data_ptr()
        if address in seen_addresses:
            value = value.clone()
        seen_addresses.add(address)
        tensors[key] = value.contiguous()
    return tensors


def write_json(file: Path, value: object) -> None:
    """Writes `value` as indented JSON in UTF-8."""
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False), encoding="utf-8")


def _save_transformers(model: "PreTrainedModel", bundle: ModelBundle, folder: Path) -> None:
    if hasattr(getattr(model, "config", None), "use_cache"):
        model.config.use_cache = True  # It was turned off for training.
    # `save_pretrained` might refuse the real generation config, so it gets a blank one, which is overwritten below.
    generation_config = getattr(model, "generation_config", None)
    if generation_config:
        model.generation_config = type(generation_config)()
    model.save_pretrained(folder)
    if generation_config:
        model.generation_config = generation_config
    save_generation_config(bundle, folder)


def _save_timm(bundle: ModelBundle, folder: Path) -> None:
    from timm.models import save_for_hf

    labels = {"label_names": class_names(bundle)} if bundle.interface.class_ids else {}
    save_for_hf(bundle.model, str(folder), model_config=labels, safe_serialization=True)


def _save_as_gpt2(model: Gpt, bundle: ModelBundle, folder: Path) -> None:
    eos_id = bundle.stop_ids[0] if bundle.stop_ids else None
    folder.mkdir()
    write_json(folder / "config.json", gpt2_config(model, eos_id))
    save_file(gpt2_weights(model), folder / "model.safetensors", METADATA)
    save_generation_config(bundle, folder)
