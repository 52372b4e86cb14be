"""The model settings that a checkpoint keeps, so that a job which only uses it need not be given them again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from optforge.checkpoint.folder import candidates_at, read_manifest
from optforge.errors import RecipeError
from optforge.recipe.job import ModelSettings
from optforge.recipe.loading import compose_config, group_options
from optforge.recipe.schema import unparse
from optforge.reporting.secrets import redacted

_TASKS = ("export", "generate", "evaluate", "inspect")
_OF_ONE_JOB = ("weights", "meta")


def settings_notes(settings: ModelSettings, arguments: Sequence[str]) -> dict[str, Any]:
    """For a checkpoint's manifest. Folders are made absolute, since the next job may start elsewhere."""
    values = {key: value for key, value in unparse(settings).items() if key not in _OF_ONE_JOB}
    for key in ("name", "tokenizer"):
        if values[key] and settings.kind != "preset" and (path := Path(values[key]).expanduser()).is_dir():
            values[key] = str(path.resolve())
    overrides = [text for text in _of_model(arguments) if not text.startswith("model.weights=")]
    return redacted({"model_settings": values, "model_overrides": overrides or ["model=tiny_gpt"]})


def with_recalled_model(config: dict[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    """The checkpoint's model settings, under those that the job gives. Another kind of model is left as it is."""
    model, notes = config.get("model"), _notes(config)
    if not isinstance(model, dict) or not notes or model.get("kind") == "custom":
        return config
    stored = notes.get("model_settings") or _composed(notes.get("model_overrides", []))
    named = {text.lstrip("+~").partition("=")[0] for text in _of_model(arguments)}
    option = _option(model)
    if ("model" in named or option != "tiny_gpt") and option != _option(stored):
        return config
    if stored.get("kind") == "custom":
        raise RecipeError(
            "The checkpoint is of a model=custom, and a job imports no code on a checkpoint's word. "
            f"Give its settings again: {' '.join(notes['model_overrides'])}"
        )
    usual = _composed([f"model={option}"] if option in group_options("model") else [])
    given = {key: value for key, value in model.items() if f"model.{key}" in named or value != usual.get(key)}
    for key in ("config", "lora"):
        if isinstance(given.get(key), dict) and isinstance(stored.get(key), dict):
            given[key] = stored[key] | given[key]
    recalled = {key: value for key, value in stored.items() if key not in _OF_ONE_JOB}
    choices = config.get("choices", {}) | {"model": _option(stored)}
    return config | {"model": recalled | given, "choices": choices}


def _notes(config: dict[str, Any]) -> dict[str, Any]:
    """Whatever is wrong with the checkpoint is told when it is opened."""
    model, save, resume = config.get("model"), config.get("save"), config.get("resume")
    if config.get("task") not in _TASKS or not isinstance(model, dict) or not isinstance(save, dict):
        return {}
    path = model.get("weights") or (save.get("dir") if resume == "auto" else resume)
    for folder in candidates_at(Path(str(path)).expanduser()) if path else ():
        with suppress(RecipeError):
            return read_manifest(folder)["notes"]
    return {}


def _of_model(arguments: Sequence[str]) -> list[str]:
    return [text for text in arguments if text.lstrip("+~").startswith(("model=", "model."))]


def _option(model: dict[str, Any]) -> Any:
    return model.get("name" if model.get("kind") == "preset" else "kind")


def _composed(overrides: Sequence[str]) -> dict[str, Any]:
    """The first checkpoints kept only their overrides, which may name options of the user's own."""
    try:
        model: Any = OmegaConf.to_container(compose_config("config", overrides).model)
    except RecipeError:
        return {}
    return model
