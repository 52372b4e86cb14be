"""Exports the text-only class of a multimodal checkpoint as the class that the checkpoint names.

`AutoModelForCausalLM` builds only the language model of some multimodal families. Other tools train that class, and so
does `model.auto_class=AutoModelForCausalLM`. But a server loads the published class, whose names differ:

    Qwen3_5ForCausalLM                model.layers.0.mlp.up_proj
    Qwen3_5ForConditionalGeneration   model.language_model.layers.0.mlp.up_proj

An adapter with the first names would do nothing there, so the export gives it the second.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from optforge.models.bundle import ModelBundle
from optforge.techniques.huggingface import PEFT_PREFIX, output_head, text_decoder


def is_text_only(bundle: ModelBundle) -> bool:
    """Whether the model, which has no adapters, is only the language model of its source."""
    source_config = bundle.source.config
    model_type = getattr(getattr(bundle.model, "config", None), "model_type", None)
    has_another_type = model_type != source_config.get("model_type")
    return bundle.interface.objective == "causal" and "text_config" in source_config and has_another_type


def has_text_only_class(source_config: dict[str, Any]) -> bool:
    """Whether `AutoModelForCausalLM` builds another class from this config than the multimodal one that it names."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(source_config.get("model_type", ""))
    return "text_config" in source_config and causal_class not in (None, *(source_config.get("architectures") or ()))


def whole_config(bundle: ModelBundle, text_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the source's config.json, with the model's own as that of its language model."""
    source = {key: value for key, value in bundle.source.config.items() if key != "quantization_config"}
    shared = {key: text_config[key] for key in ("dtype", "tie_word_embeddings") if key in text_config}
    return source | shared | {"text_config": {key: text_config[key] for key in text_config.keys() - {"architectures"}}}


def fit_to_published_class(bundle: ModelBundle, tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
    """Renames an adapter's tensors and targets in place, if it was trained on the text-only class of its source."""
    if not is_text_only(bundle):
        return
    import transformers

    published_config = transformers.AutoConfig.for_model(**copy.deepcopy(bundle.source.config))
    with torch.device("meta"):
        published = transformers.AutoModelForImageTextToText.from_config(published_config)
    prefixes = {
        f"{_name_of(find(bundle.model), bundle.model)}.": f"{_name_of(find(published), published)}."
        for find in (text_decoder, output_head)
    }

    def renamed(name: str) -> str:
        for own, theirs in prefixes.items():
            if f"{name}.".startswith(own):
                return (theirs + f"{name}.".removeprefix(own)).removesuffix(".")
        return name

    for key in list(tensors):
        tensors[PEFT_PREFIX + renamed(key.removeprefix(PEFT_PREFIX))] = tensors.pop(key)

    # A target such as "q_proj" would match in the tower too, so the targets become the adapted layers' full names.
    adapted = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    layers = [name for name, module in published.named_modules() if isinstance(module, nn.Linear | nn.Embedding)]
    config["target_modules"] = [name for name in layers if name in adapted]
    config["layers_to_transform"] = None
    config["layers_pattern"] = None
    for key in ("target_parameters", "modules_to_save"):
        if config.get(key):
            config[key] = [renamed(name) for name in config[key]]
    for key in ("rank_pattern", "alpha_pattern"):
        config[key] = {renamed(pattern): value for pattern, value in config[key].items()}
    config["auto_mapping"] = {"base_model_class": type(published).__name__, "parent_library": "transformers"}


def _name_of(part: nn.Module | None, model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)
