"""Migrates the settings of older checkpoints. Those that keep no config have them read from what else they hold.

Those were trained under these defaults, so a job that continues one gets them and not today's: an alpha of 8 at any
rank, fp32, no warm-up, no clipping, 50 steps, and four batches of validation.
"""

import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from optforge.errors import RecipeError
from optforge.recipe.defaults import PEFT_ALPHA, WITHOUT_A_FILE
from optforge.recipe.loading import compose_config
from optforge.reporting.secrets import MASK

# These count as given, so that today's defaults for a fine-tune do not replace them.
_FIXED_KEYS = ("clip_norm", "precision", "seq_len", "batch_size", "optimizer.lr", "quantization", "save.keep")


def model_of_older(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the `model` part of the config with which an older checkpoint was trained, or {} if it is not known."""
    notes = manifest["notes"]
    settings = notes.get("model_settings") or _composed_model(notes.get("model_overrides", []))
    left_out = ("weights", "meta", "arguments", "auto_class")
    model = with_older_towers({key: value for key, value in settings.items() if key not in left_out})
    model |= notes.get("model_settings", {}).get("arguments", {})

    lora = model.get("lora")
    if lora is not None:
        lora_arguments = lora if isinstance(lora, dict) else {"r": lora}
        model["lora"] = {"lora_alpha": PEFT_ALPHA} | lora_arguments

    # A name that happened to hold a secret's text was masked in the settings, but not in the description of the base.
    base = manifest["base"]
    if MASK in str(model.get("name")) and base["name"]:
        folder = base.get("files")
        if folder and Path(base["name"]).name == Path(folder).name:
            model["name"] = folder
        else:
            hub_id, _, _ = base["name"].partition("@")
            model["name"] = hub_id
    return model


def with_older_towers(model: dict[str, Any]) -> dict[str, Any]:
    """Gives the stored settings of a transformers model from before `model.auto_class` their meaning of that time.

    No tower was frozen then. `model.head=causal` always meant AutoModelForCausalLM, which builds Qwen3.5 without its
    tower, and with other names for its weights.
    """
    if model.get("kind") != "hf" or "auto_class" in model:
        return model
    auto_class = "AutoModelForCausalLM" if model.get("head") == "causal" else None
    return model | {"auto_class": auto_class, "train_vision": True}


def settings_of_older(folder: Path, manifest: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns an older checkpoint's config, as far as it is known, and the keys of it that no default may change."""
    from optforge.checkpoint.reader import open_checkpoint  # It imports torch, which the launcher avoids.

    try:
        checkpoint = open_checkpoint(folder)
        data_notes = checkpoint.own_state(0)["extra"]["data"]
        rate = checkpoint.state["scheduler"]["base_lrs"][0]
    except RecipeError:  # The checkpoint is damaged, which the job will say as it takes an earlier one.
        data_notes = {}
        rate = None

    config: dict[str, Any] = {"model": model_of_older(manifest), **WITHOUT_A_FILE, "schedule": {"warmup": 0}}
    config |= {key: data_notes[key] for key in ("seed", "seq_len") if key in data_notes}
    config["save"] = {"keep": None}  # What the first command said is not known, so nothing is deleted.
    if rate is not None:
        config["optimizer"] = {"lr": rate}
    # The batch size is known if every step can have had the same.
    batch_size, remainder = divmod(manifest["notes"].get("samples_seen", 0), max(1, manifest["step"]))
    if batch_size and not remainder:
        config["batch_size"] = batch_size
    recipe = compose_config("recipe", [f"quantization={manifest['base']['quantization']}"])
    quantization: Any = OmegaConf.to_container(recipe.quantization)
    if manifest["base"]["quantization"] != "none":
        quantization["skip"] = _unquantized_experts(manifest["base"]["weights"])
    config["quantization"] = quantization
    return config, list(_FIXED_KEYS)


def _unquantized_experts(base_weights: dict[str, Any]) -> list[str]:
    """Returns the entries of `quantization.skip` for a mixture's stacked experts, which those runs never quantized."""
    patterns = set()
    for name, weight in base_weights.items():
        if len(weight["shape"]) == 3 and name.endswith(("up_proj", "down_proj")) and not weight["bits"]:
            patterns.add(re.sub(r"\.\d+\.", ".*.", name))
    return sorted(patterns)


def _composed_model(overrides: list[str]) -> dict[str, Any]:
    """Composes the model's settings from the overrides, which are all that format 1 kept of them."""
    try:
        model: Any = OmegaConf.to_container(compose_config("config", overrides).model)
    except RecipeError:  # The overrides name an option from the user's own config folder.
        return {}
    return model
