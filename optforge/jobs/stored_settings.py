"""The settings that a checkpoint keeps, and how a later job gets them back.

A job that resumes takes every setting that its command does not give. A job that only uses the weights takes the
model's settings. A setting counts as given if the command names it, or if its value is not the default.
"""

import functools
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from optforge.checkpoint.folder import candidates_at, read_manifest
from optforge.errors import RecipeError
from optforge.jobs.older_settings import model_of_older, settings_of_older
from optforge.recipe.defaults import WITHOUT_A_FILE
from optforge.recipe.given import given_keys, is_given
from optforge.recipe.job import Job
from optforge.recipe.loading import JOB_GROUPS, compose_config, group_options
from optforge.recipe.recipe import GROUPS
from optforge.recipe.schema import unparse
from optforge.reporting.secrets import MASK, redacted, redacted_by_name

Config = dict[str, Any]

_OF_THE_LAYOUT = ("sharding", "pipeline", "tensor_parallel", "context_parallel")
_OF_A_TRAINING = (
    *GROUPS,
    *("tensor_parallel", "context_parallel", "micro_batch", "memory_limit_gb", "allow_resplit", "clip_norm"),
    *("model", "data", "optimizer", "schedule", "logger", "generate", "save", "early_stop"),
    *("steps", "epochs", "batch_size", "seq_len", "image_size", "eval_every", "eval_batches", "log_every", "seed"),
    *("device", "ranks", "max_restarts", "stall_s"),
)
_OF_ONE_JOB = {"model": ("weights", "meta"), "save": ("dir",)}
_PATHS = ("path", "val_path", "template", "name", "tokenizer")
# A setting of the first kind is taken only if the command gives none of the second.
_GOES_WITH = {"steps": ("epochs",), "epochs": ("steps",), "ranks": _OF_THE_LAYOUT, "memory_limit_gb": ("micro_batch",)}


class Recalled(NamedTuple):
    config: Config
    given: frozenset[str]  # by this command, or by the earlier ones of the same training
    taken: list[str]  # the keys that an earlier command gave, and that this one got from the checkpoint


def settings_notes(job: Job, steps: int, arguments: Sequence[str]) -> dict[str, Any]:
    """For a checkpoint's manifest."""
    config = {key: _storable(key, job.config[key]) for key in _OF_A_TRAINING}
    config["steps"] = steps
    model = unparse(job.model)
    model |= model.pop("arguments")
    overrides = [text for text in _of_model(arguments) if not text.startswith("model.weights=")]
    return {
        "config": config,
        "given": job.given,
        "model_settings": _storable("model", model),
        "model_overrides": redacted(overrides) or [f"model={_option('model', model)}"],
    }


def with_stored_settings(config: Config, arguments: Sequence[str]) -> Recalled:
    """A part that is no mapping is left for `parse` to refuse, and what is wrong with a checkpoint for its opening."""
    given = given_keys(arguments)
    if not all(isinstance(config.get(key), dict) for key in ("model", "save")):
        return Recalled(config, given, [])
    resumed = config["save"].get("dir") if config.get("resume") == "auto" else config.get("resume")
    if config.get("task") == "train" and (found := _newest(resumed)):
        folder, manifest = found
        notes = manifest["notes"]
        if "config" in notes:
            stored, stored_given = notes["config"], notes["given"]
        else:
            stored, stored_given = settings_of_older(folder, manifest)
    elif found := _newest(config["model"].get("weights") or resumed):
        stored, stored_given = _of_the_model(found[1], config), []
    else:
        return Recalled(config, given, [])

    merged = _merged(config, stored, given)
    taken = [key for key in stored_given if _at(merged, key) != _at(config, key)]
    return Recalled(merged, given | set(stored_given), taken)


def _newest(path: Any) -> tuple[Path, dict[str, Any]] | None:
    """Of a job's checkpoints. One from run.save has no settings."""
    for folder in candidates_at(Path(str(path)).expanduser()) if path else ():
        with suppress(RecipeError):
            manifest = read_manifest(folder)
            return (folder, manifest) if manifest.get("notes") else None
    return None


def _of_the_model(manifest: dict[str, Any], config: Config) -> Config:
    """Its settings, and the defaults that come with its kind. What is frozen, and the rate, belong to one training."""
    notes = manifest["notes"]
    model = notes["model_settings"] if "config" in notes else model_of_older(manifest)
    if not model or config["model"].get("kind") == "custom":
        return {}
    option = _option("model", model)
    if _option("model", config["model"]) not in (option, "tiny_gpt"):
        return {}  # the command names another kind of model
    usual = _usual((f"model={option}",))
    if config.get("task") == "train":
        model = model | {key: usual["model"][key] for key in ("freeze", "lr")}
    return {"model": model, "optimizer": {"lr": usual["optimizer"]["lr"]}} | {key: usual[key] for key in WITHOUT_A_FILE}


def _merged(config: Config, stored: Config, given: Collection[str]) -> Config:
    groups = [group for group in stored if group in JOB_GROUPS and isinstance(config.get(group), dict)]
    options = {group: _option(group, config[group]) for group in groups}
    chosen = [f"{group}={option}" for group, option in options.items() if option in group_options(group)]
    usual = _usual(tuple(chosen))  # this command without its own values
    plain = _usual(tuple(text for text in chosen if text.startswith("model=")))

    def is_own(key: str) -> bool:
        return is_given(key, given) or _at(config, key) != _at(usual, key)

    merged = config | {"choices": dict(config.get("choices", {}))}
    for key, value in stored.items():
        part = config.get(key)
        if not isinstance(value, dict):
            if not any(map(is_own, (key, *_GOES_WITH.get(key, ())))):
                merged[key] = value
            continue
        if not isinstance(part, dict):
            continue
        option = _option(key, value) if key in groups else None
        if option == "custom":
            merged[key] = _custom_part(key, part, value, given)
            continue
        own = {name: each for name, each in part.items() if is_own(f"{key}.{name}")}
        if option in (None, options.get(key)):
            merged[key] = part | _over(value, own)
        elif key not in given and options[key] == _option(key, _usual(())[key] if key == "model" else plain[key]):
            merged[key] = {name: part[name] for name in _OF_ONE_JOB.get(key, ()) if name in part} | _over(value, own)
            merged["choices"][key] = option
        elif key == "schedule" and "warmup" not in own:
            merged[key] = part | {"warmup": value["warmup"]}
    if merged["model"].get("kind") == "hf":
        merged["model"].setdefault("meta", None)
    return merged


def _over(stored: Config, own: Config) -> Config:
    """The command's keys over the stored ones, also inside `model.config` and `model.lora`."""
    merged = {key: value for key, value in stored.items() if not _is_masked(key, value)} | own
    for key in own.keys() & {"config", "lora"}:
        value = {"r": own[key]} if key == "lora" and type(own[key]) is int else own[key]
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            merged[key] = stored[key] | value
    return merged


def _is_masked(key: str, value: Any) -> bool:
    return key not in _PATHS[:3] and MASK in str(value)


def _custom_part(group: str, part: Config, stored: Config, given: Collection[str]) -> Config:
    """Its plain arguments are taken. What names code, or was masked, has to be given again."""
    absent = {
        key: value
        for key, value in stored.items()
        if value is not None and part.get(key) is None and not is_given(f"{group}.{key}", given)
    }
    missing = [
        f"{group}.{key}={value}"
        for key, value in absent.items()
        if key == "loss" or "_target_" in f"{key}{value}" or MASK in str(value)
    ]
    if part.get("kind") != "custom" or missing:
        wanted = missing if part.get("kind") == "custom" else [f"{group}=custom", *missing]
        raise RecipeError(
            f"The checkpoint is of a {group}=custom, and a job imports no code on a checkpoint's word. "
            f"Give its settings again: {' '.join(wanted)}"
        )
    return part | absent


def _storable(key: str, value: Any) -> Any:
    """With absolute paths, since the next job may start elsewhere.

    What is needed to load is never masked for happening to hold a secret's text. A custom part's arguments may be,
    since any of them may be a secret. Those are then asked for again.
    """
    if not isinstance(value, dict):
        return value
    part = {name: each for name, each in value.items() if name not in _OF_ONE_JOB.get(key, ())}
    if key in ("logger", "generate") or part.get("kind") == "custom":
        return redacted(part) | ({"kind": part["kind"]} if "kind" in part else {})
    if key in ("model", "data") and part.get("kind") != "preset":
        part = _with_absolute_paths(part)
    if key == "data" and part.get("mix"):
        part["mix"] = [_with_absolute_paths(source) for source in part["mix"]]
    return redacted_by_name(part)


def _with_absolute_paths(part: Config) -> Config:
    paths = {key: Path(part[key]).expanduser() for key in _PATHS if isinstance(part.get(key), str) and part[key]}
    return part | {key: str(path.absolute()) for key, path in paths.items() if os.path.exists(path)}


def _of_model(arguments: Sequence[str]) -> list[str]:
    return [text for text in arguments if text.lstrip("+~").startswith(("model=", "model."))]


def _option(group: str, part: Config) -> Any:
    return part.get("name" if group in GROUPS or part.get("kind") == "preset" else "kind")


def _at(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config


@functools.cache
def _usual(overrides: tuple[str, ...]) -> Any:
    return OmegaConf.to_container(compose_config("config", overrides), resolve=True)
