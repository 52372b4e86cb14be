"""Writes a model in the forms that other tools load."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from optforge.errors import RecipeError
from optforge.models.built import Built
from optforge.models.gpt import Gpt
from optforge.models.own import GPT2_SETTINGS, GPT2_SIZE_KEYS, is_transposed

_FORMAT = {"format": "pt"}


def export_model(built: Built, merge: bool, folder: Path) -> dict[str, str]:
    """Returns the name of each thing that it wrote."""
    model: Any = built.model
    has_adapters = hasattr(model, "peft_config")
    if has_adapters and not merge:
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        _save_tokenizer(built, folder / "adapter")
        return {"adapter": "adapter"}
    model = model.merge_and_unload() if has_adapters else model
    save_file(_separate(model.state_dict()), folder / "model.safetensors", _FORMAT)
    if isinstance(model, Gpt):
        _save_as_gpt2(model, built, folder / "pretrained")
    elif hasattr(model, "save_pretrained"):
        if hasattr(model.config, "use_cache"):
            model.config.use_cache = True  # it was off for training
        model.save_pretrained(folder / "pretrained")
    else:
        return {"weights": "model.safetensors"}
    _save_tokenizer(built, folder / "pretrained")
    return {"weights": "model.safetensors", "pretrained": "pretrained"}


def _separate(state: dict[str, Any]) -> dict[str, Tensor]:
    """safetensors stores no shared memory, and a strict load wants every key of a tied weight."""
    seen, tensors = set(), {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise RecipeError(f"{key} is no tensor, so safetensors cannot hold it. Use run.load and run.state_dict.")
        address = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if address in seen else value).contiguous()
        seen.add(address)
    return tensors


def _save_as_gpt2(model: Gpt, built: Built, folder: Path) -> None:
    own = model.config
    sizes = dict(zip(GPT2_SIZE_KEYS, (own.vocab_size, own.context, own.layers, own.width, own.heads), strict=True))
    end = built.interface.tokenizer().special_id("eos") if built.interface.tokenizer else None
    config = {**GPT2_SETTINGS, **sizes, **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), own.dropout)}
    config |= {"architectures": ["GPT2LMHeadModel"], "layer_norm_epsilon": own.norm_eps}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": end, "eos_token_id": end}, indent=2))
    weights = {
        f"transformer.{key}": (weight.t() if is_transposed(key, weight) else weight).detach().contiguous()
        for key, weight in model.named_parameters()
    }
    save_file(weights, folder / "model.safetensors", _FORMAT)


def _save_tokenizer(built: Built, folder: Path) -> None:
    if built.interface.tokenizer is not None:
        built.interface.tokenizer().save(folder)
