"""Writes a model in the forms that other tools load."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.models.bundle import ModelBundle
from optforge.models.classes import class_names
from optforge.models.gpt import Gpt
from optforge.models.own import GPT2_SETTINGS, GPT2_SIZE_KEYS, is_transposed
from optforge.models.source import EXPORT_NOTES
from optforge.models.source_files import copy_other_files, keep_config_keys

FORMAT = {"format": "pt"}


def export_full(bundle: ModelBundle, folder: Path, dtype: torch.dtype | None) -> dict[str, str]:
    """Returns the name of each thing that it wrote. With no `dtype`, each weight gets that of its source."""
    set_dtypes(bundle, dtype)
    save_plain(bundle, folder)
    written = {"weights": "model.safetensors"}
    return written | {"pretrained": "pretrained"} if save_pretrained(bundle, folder / "pretrained") else written


def set_dtypes(bundle: ModelBundle, dtype: torch.dtype | None) -> None:
    for name, tensor in bundle.model.state_dict(keep_vars=True).items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            continue
        wanted = bundle.source.dtypes.get(name, tensor.dtype)
        if dtype and (isinstance(tensor, nn.Parameter) or wanted != torch.float32):
            wanted = dtype
        cast = tensor.data.to(wanted)
        if wanted == torch.float16 and (cast.isinf() & tensor.isfinite()).any():
            raise RecipeError(f"{name} has values past the range of fp16. Use export.dtype=bf16 or fp32.")
        tensor.data = cast


def save_plain(bundle: ModelBundle, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    save_file(separate(bundle.model.state_dict()), folder / "model.safetensors", FORMAT)
    if bundle.interface.objective in ("classification", "image") and bundle.interface.class_ids:
        write_json(folder / "labels.json", class_names(bundle))


def save_pretrained(bundle: ModelBundle, folder: Path) -> bool:
    """Returns whether the model's library has such a form."""
    model: Any = bundle.model
    if isinstance(model, Gpt):
        _save_as_gpt2(model, bundle, folder)
    elif hasattr(model, "save_pretrained"):
        _save_transformers(model, bundle, folder)
    elif hasattr(model, "pretrained_cfg"):
        from timm.models import save_for_hf

        labels = {"label_names": class_names(bundle)} if bundle.interface.class_ids else {}
        save_for_hf(model, str(folder), model_config=labels, safe_serialization=True)
    else:
        return False
    save_tokenizer(bundle, folder)
    source = bundle.source
    if source.location:
        # A new head has other classes, whatever the source's config says of them.
        of_the_head = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type") if source.new else ()
        keep_config_keys(source.config, (*source.changed_keys, *of_the_head), folder / "config.json")
        copy_other_files(*source.location, folder, source.has_own_tokenizer)
    return True


def save_tokenizer(bundle: ModelBundle, folder: Path) -> None:
    try:
        tokenizer = bundle.interface.tokenizer and bundle.interface.tokenizer()
    except RecipeError as error:  # a model can train without one, on data=tokens
        warnings.warn(f"The export has no tokenizer: {first_line(error)}", stacklevel=2)
        return
    if tokenizer:
        tokenizer.save(folder)
    if bundle.answers:
        write_json(folder / EXPORT_NOTES, {"answers": True})


def save_generation_config(bundle: ModelBundle, folder: Path) -> None:
    """Written as it is: transformers refuses to save some settings that it loads."""
    config = getattr(bundle.model, "generation_config", None)
    if bundle.interface.objective in ("causal", "seq2seq") and (config or bundle.stop_ids):
        ends = list(bundle.stop_ids)
        settings = json.loads(config.to_json_string()) if config else {}
        settings |= {"eos_token_id": ends if ends[1:] else ends[0]} if ends else {}
        settings.pop("_from_model_config", None)  # or the model's config would overrule it
        write_json(folder / "generation_config.json", settings)


def separate(state: dict[str, Any]) -> dict[str, Tensor]:
    """safetensors stores no shared memory, and a strict load wants every key of a tied weight."""
    seen, tensors = set(), {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise RecipeError(f"{key} is no tensor, so safetensors cannot hold it. Use run.load and run.state_dict.")
        address = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if address in seen else value).contiguous()
        seen.add(address)
    return tensors


def write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False), encoding="utf-8")


def _save_transformers(model: Any, bundle: ModelBundle, folder: Path) -> None:
    if hasattr(getattr(model, "config", None), "use_cache"):
        model.config.use_cache = True  # it was off for training
    if generation := getattr(model, "generation_config", None):
        model.generation_config = type(generation)()
    model.save_pretrained(folder)
    if generation:
        model.generation_config = generation
    save_generation_config(bundle, folder)


def _save_as_gpt2(model: Gpt, bundle: ModelBundle, folder: Path) -> None:
    own, end = model.config, next(iter(bundle.stop_ids), None)
    sizes = dict(zip(GPT2_SIZE_KEYS, (own.vocab_size, own.context, own.layers, own.width, own.heads), strict=True))
    config = {**GPT2_SETTINGS, **sizes, **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), own.dropout)}
    config |= {"architectures": ["GPT2LMHeadModel"], "layer_norm_epsilon": own.norm_eps, "n_ctx": own.context}
    config |= {"tie_word_embeddings": model.lm_head.weight is model.wte.weight}
    config |= {"torch_dtype": str(model.wte.weight.dtype).removeprefix("torch.")}
    folder.mkdir()
    write_json(folder / "config.json", config | {"bos_token_id": end, "eos_token_id": end})
    named = model.named_parameters()
    weights = {gpt2_name(key): (w.t() if is_transposed(key, w) else w).detach().contiguous() for key, w in named}
    save_file(weights, folder / "model.safetensors", FORMAT)
    save_generation_config(bundle, folder)


def gpt2_name(name: str) -> str:
    """In transformers, of a module or a weight of our GPT."""
    return name if name.startswith("lm_head") else f"transformer.{name}"
