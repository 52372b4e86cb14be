"""Writes a job as a Hydra config that names only what sets it apart from the defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from optforge.recipe.loading import JOB_GROUPS, compose_config, group_options

_PARTS = ("model", "data", "optimizer", "schedule", "logger")


def write_config(config: Mapping[str, Any], overrides: Sequence[str], path: Path) -> Path:
    """`config` is a resolved job without its recipe, which `overrides` give. A user's own option is spelt out."""
    chosen = [f"{g}={name}" for g, name in config["choices"].items() if g in _PARTS and name in group_options(g)]
    groups = [*chosen, *(text for text in overrides if text.partition("=")[0] in JOB_GROUPS)]
    usual, wanted = (_resolved(lines) for lines in (groups, [*chosen, *overrides]))
    wanted |= {key: value for key, value in config.items() if key != "choices"}
    defaults = [{f"override /{group}": name} for group, name in (text.split("=") for text in groups)]
    text = yaml.safe_dump({"defaults": ["config", "_self_", *defaults], **_changed(wanted, usual)}, sort_keys=False)
    path.write_text(text, encoding="utf-8")
    return path


def _resolved(overrides: Sequence[str]) -> Any:
    return OmegaConf.to_container(compose_config("config", overrides), resolve=True)


def _changed(wanted: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _changed(value, usual[key]) if isinstance(value, dict) and isinstance(usual.get(key), dict) else value
        for key, value in wanted.items()
        if key not in usual or value != usual[key]
    }
