"""Turns a PEFT adapter's folder into the settings of the model that it belongs to.

    model.name=out/adapter

becomes, from the adapter_config.json and the tokenizer in that folder:

    model.name=Qwen/Qwen3-8B model.adapter=out/adapter model.tokenizer=out/adapter model.lora={r:16,...}

From there on it is a LoRA job like any other, whose checkpoints keep these settings. models/adapter_folder.py loads
the adapter's weights.
"""

import json
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError, first_line
from optforge.recipe.defaults import PEFT_ALPHA, PEFT_RANK

CONFIG_FILE = "adapter_config.json"

# These keys of an adapter's config say where it came from, and not what it computes.
_ORIGIN_KEYS = ("peft_type", "peft_version", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode")
_HEADS = {"SEQ_CLS": "classification", "SEQ_2_SEQ_LM": "seq2seq"}
_CAN_BE_CHANGED = ("lora_dropout",)


def with_adapter_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with the base, the tokenizer and `model.lora` of the adapter that it names, if any."""
    model = config.get("model")
    if not isinstance(model, dict) or model.get("kind") != "hf":
        return config
    name = str(model.get("name") or "")
    name_is_adapter = bool(name) and Path(name, CONFIG_FILE).expanduser().is_file()
    if name_is_adapter and model.get("adapter"):
        raise RecipeError(f"model.name={name} is an adapter, and model.adapter names one too. Give one of them.")
    if not (name_is_adapter or model.get("adapter")):
        return config

    folder = Path(name if name_is_adapter else str(model["adapter"])).expanduser().absolute()
    adapter = _read_config(folder)
    model = model | {"adapter": str(folder), "lora": _lora_settings(adapter, model.get("lora"), folder)}
    if name_is_adapter or not name:
        model["name"] = _find_base(adapter.get("base_model_name_or_path"), folder)
        model["revision"] = model.get("revision") or adapter.get("revision")
    if not model.get("tokenizer") and (folder / "tokenizer_config.json").is_file():
        model["tokenizer"] = str(folder)
    if model.get("head") == "auto":
        model["head"] = _HEADS.get(adapter.get("task_type") or "", "auto")
    return config | {"model": model}


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        adapter = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise RecipeError(
            f"{folder / CONFIG_FILE} cannot be read: {first_line(error)}. Give a folder in which PEFT saved an adapter."
        ) from None
    if adapter.get("peft_type") != "LORA":
        raise RecipeError(
            f"{folder} holds a {adapter.get('peft_type')} adapter, and only LoRA can be trained on. Merge it into its "
            "base with PEFT, and give that model."
        )
    return adapter


def _lora_settings(adapter: dict[str, Any], given: Any, folder: Path) -> dict[str, Any]:
    """Returns the adapter's arguments of `peft.LoraConfig`, and refuses a `model.lora` that contradicts them."""
    # An empty value is PEFT's default. Leaving those out lets in adapters from versions with other arguments.
    settings = {key: value for key, value in adapter.items() if value and key not in _ORIGIN_KEYS}
    settings["r"] = adapter.get("r", PEFT_RANK)
    settings["lora_alpha"] = adapter.get("lora_alpha", PEFT_ALPHA)
    settings["target_modules"] = adapter.get("target_modules") or []
    if settings.get("task_type") != "SEQ_CLS":
        settings.pop("task_type", None)  # The export sets it. In training it would only wrap the model's forward pass.

    if given is None:
        return settings
    changes = given if isinstance(given, dict) else {"r": given}
    for key, value in changes.items():
        if key not in _CAN_BE_CHANGED and value != adapter.get(key):
            raise RecipeError(
                f"The adapter in {folder} has {key}={adapter.get(key)}, and model.lora has {key}={value}. Drop "
                "model.lora to train this adapter on. For new adapters, first merge it: task=export export.merge=true"
            )
    return settings | {key: value for key, value in changes.items() if key in _CAN_BE_CHANGED}


def _find_base(name: str | None, folder: Path) -> str:
    """Returns the base's folder or hub id. A relative path may be from the working folder of the adapter's export."""
    fix = f"Give the base too: model.name=BASE model.adapter={folder}"
    if not name:
        raise RecipeError(f"The adapter in {folder} does not name its base. {fix}")
    path = Path(name).expanduser()
    # An export that has its own base keeps it beside the adapter, wherever the two are moved.
    places = [folder.parent / "base"] if path.name == "base" and folder.name == "adapter" else []
    places += [path, *(parent / path for parent in folder.parents)]
    for place in places:
        if (place / "config.json").is_file():
            return str(place.resolve())
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise RecipeError(f"The adapter in {folder} was trained on {name}, and there is no model there. {fix}")
    return name
