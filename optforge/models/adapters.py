"""Exports a LoRA run: merged into its base, or as an adapter with all that PEFT needs to give the trained model."""

import json
import os
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.models import exporters as export
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt
from optforge.models.partial import plain_name
from optforge.techniques.huggingface import PEFT_PREFIX, pretrained_parts

_TASK_TYPES = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}


def checksums(model: nn.Module) -> dict[str, int]:
    return {key: _checksum(value) for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def merge_adapters(bundle: ModelBundle) -> None:
    """An adapter changes one use of a tied weight, so such a weight is untied first."""
    wrapped: Any = bundle.model
    model = wrapped.get_base_model()
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    adapted = [
        f"{name}.{key}"
        for name, module in model.named_modules()
        if name.endswith((".base_layer", ".original_module"))
        for key, weight in module.named_parameters()
        if owners[weight] > 1
    ]
    if adapted:
        _untie(model, plain_name(adapted[0]))
    bundle.model = wrapped.merge_and_unload()


def export_adapter(
    bundle: ModelBundle, source: dict[str, int], folder: Path, final: Path, dtype: torch.dtype | None
) -> dict[str, str]:
    """`source` has the checksums of the model before training. `folder` will be renamed to `final`.

    Where the adapters lie on something else than that model as published, their base is written beside them.
    """
    wrapped: Any = bundle.model
    adapter, written = folder / "adapter", {"adapter": "adapter"}
    wrapped.save_pretrained(adapter, save_embedding_layers=False)
    (adapter / "README.md").unlink(missing_ok=True)  # an empty model card, with the base's path on this machine
    tensors = load_file(adapter / "adapter_model.safetensors")
    settings = json.loads((adapter / "adapter_config.json").read_text(encoding="utf-8"))
    rest = {key: t for key, t in wrapped.state_dict().items() if key not in tensors and plain_name(key) in source}
    changed = any(_checksum(value) != source[plain_name(key)] for key, value in rest.items())
    # With these in it, the adapter also fits the published model once that has the new shapes.
    tensors |= {key: value for key, value in rest.items() if plain_name(key) in bundle.source.new}
    tensors = {key: value.to(dtype or value.dtype, copy=True) for key, value in tensors.items()}

    bundle.model = wrapped.unload()
    settings |= {"base_model_name_or_path": bundle.source.name, "revision": bundle.source.revision}
    if bundle.source.name and Path(bundle.source.name).is_dir():
        settings["base_model_name_or_path"] = _from_working_folder(Path(bundle.source.name))
    if isinstance(bundle.model, Gpt) or pretrained_parts(bundle.model):
        settings["task_type"] = settings.get("task_type") or _TASK_TYPES.get(bundle.interface.objective)
    if changed or bundle.source.name is None:
        export.set_dtypes(bundle, dtype)
        if not export.save_pretrained(bundle, folder / "base"):
            export.save_plain(bundle, folder / "base")
        # PiSSA and its like would otherwise change the base once more as they load.
        settings |= {"revision": None, "init_lora_weights": True}
        settings["base_model_name_or_path"] = _from_working_folder(final / "base")
        written["base"] = "base"
    if isinstance(bundle.model, Gpt):
        tensors = {PEFT_PREFIX + export.gpt2_name(key.removeprefix(PEFT_PREFIX)): t for key, t in tensors.items()}
        settings["fan_in_fan_out"] = True
        settings["auto_mapping"] = {"base_model_class": "GPT2LMHeadModel", "parent_library": "transformers"}
        if isinstance(pattern := settings["target_modules"], str):
            settings["target_modules"] = rf"(?:transformer\.)?(?:{pattern})"
    save_file(export.separate(tensors), adapter / "adapter_model.safetensors", export.FORMAT)
    export.write_json(adapter / "adapter_config.json", settings)
    export.save_tokenizer(bundle, adapter)
    export.save_generation_config(bundle, adapter)
    return written


def _from_working_folder(folder: Path) -> str:
    """PEFT looks for a base from there. An absolute path would tie the adapter to this machine, and name its user."""
    return os.path.relpath(folder.resolve())


def _untie(model: Any, adapted: str) -> None:
    config = getattr(model, "config", None)
    can_say_so = hasattr(config, "tie_word_embeddings") and not getattr(config, "is_encoder_decoder", False)
    if not (can_say_so or isinstance(model, Gpt)):
        raise RecipeError(
            f"{adapted} is tied to another weight, which merging its adapter would change too, and this model cannot "
            "be loaded untied. Drop export.merge, to export the adapter."
        )
    seen = set()
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, key, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(weight)
    if can_say_so:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy())
