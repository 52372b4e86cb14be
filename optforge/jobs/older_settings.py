"""Migrates the checkpoints that keep no config: their settings are read from what else they hold.

They were trained under these defaults, so a job that continues one gets them and not today's: an alpha of 8 at any
rank, fp32, no warm-up, no clipping, 50 steps, and four batches of validation.
"""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from optforge.errors import RecipeError
from optforge.recipe.defaults import PEFT_ALPHA, WITHOUT_A_FILE
from optforge.recipe.loading import compose_config
from optforge.reporting.secrets import MASK


def model_of_older(manifest: dict[str, Any]) -> dict[str, Any]:
    notes = manifest["notes"]
    model = notes.get("model_settings") or _composed(notes.get("model_overrides", []))
    model = {key: value for key, value in model.items() if key not in ("weights", "meta", "arguments")}
    model |= notes.get("model_settings", {}).get("arguments", {})
    lora = model.get("lora")
    if lora is not None:
        model["lora"] = {"lora_alpha": PEFT_ALPHA} | (lora if isinstance(lora, dict) else {"r": lora})
    base = manifest["base"]
    if MASK in str(model.get("name")) and base["name"]:  # a secret's text was masked in it, but not here
        folder = base.get("files")
        is_local = folder and Path(base["name"]).name == Path(folder).name
        model["name"] = folder if is_local else base["name"].partition("@")[0]
    return model


def settings_of_older(folder: Path, manifest: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The config, as far as it is known, and the keys of it that no default may change."""
    from optforge.checkpoint.reader import open_checkpoint  # here, since it imports torch

    try:
        checkpoint = open_checkpoint(folder)
        data = checkpoint.own_state(0)["extra"]["data"]
        rate = checkpoint.state["scheduler"]["base_lrs"][0]
    except RecipeError:  # it is damaged, which the job says as it takes an earlier one
        data, rate = {}, None

    config: dict[str, Any] = {"model": model_of_older(manifest), **WITHOUT_A_FILE, "schedule": {"warmup": 0}}
    config |= {key: data[key] for key in ("seed", "seq_len") if key in data}
    config["save"] = {"keep": None}  # what the first command said is not known, so nothing is deleted
    if rate is not None:
        config["optimizer"] = {"lr": rate}
    batch_size, rest = divmod(manifest["notes"].get("samples_seen", 0), max(1, manifest["step"]))
    if batch_size and not rest:
        config["batch_size"] = batch_size
    quantization = compose_config("recipe", [f"quantization={manifest['base']['quantization']}"]).quantization
    config["quantization"] = OmegaConf.to_container(quantization)
    return config, ["clip_norm", "precision", "seq_len", "batch_size", "optimizer.lr", "quantization", "save.keep"]


def _composed(overrides: list[str]) -> dict[str, Any]:
    """Format 1 kept only the overrides, which may name options of the user's own."""
    try:
        model: Any = OmegaConf.to_container(compose_config("config", overrides).model)
    except RecipeError:
        return {}
    return model
