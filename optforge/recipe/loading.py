"""Composes overrides with Hydra, and turns its errors into short ones."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from optforge.errors import RecipeError, first_line, suggest
from optforge.recipe.recipe import GROUPS, Recipe
from optforge.recipe.schema import option_error

JOB_GROUPS = (*GROUPS, "model", "data", "optimizer", "schedule", "logger", "hardware", "sweep")
_PLUGINS = {
    ("hydra-optuna-sweeper", "optuna"): "sweeper/optuna",
    ("hydra-submitit-launcher", "slurm"): "launcher/submitit_(slurm|local)",
}


def load_recipe(*overrides: str) -> Recipe:
    """Compose a recipe from command-line style overrides, such as "precision=bf16"."""
    for text in overrides:
        if not isinstance(text, str):
            raise RecipeError('load_recipe takes one string for each override: load_recipe("a=b", "c=d").')
    recipe = Recipe.from_config(compose_config("recipe", overrides))
    object.__setattr__(recipe, "_named", keys_named_in(overrides))
    return recipe


def keys_named_in(arguments: Sequence[str]) -> frozenset[str]:
    """The groups and top-level keys that these overrides set."""
    return frozenset(re.split(r"[.=@]", text.lstrip("+~"))[0] for text in arguments)


def compose_config(
    name: str, overrides: Sequence[str], folder: Path | None = None, with_hydra: bool = False
) -> DictConfig:
    """Compose one job. `folder` holds the user's own config files."""
    parsed = [parse_override(text) for text in overrides]
    for override in parsed:
        if override.is_sweep_override():
            raise RecipeError(
                f"'{override.input_line}' lists several values. Sweep them with -m, or quote the value if the comma "
                f"is part of it: {_quoted(str(override.input_line))}"
            )
        if override.key_or_group in JOB_GROUPS and not override.is_delete():
            options = group_options(override.key_or_group, folder)
            if override.value() not in options:
                raise option_error(override.key_or_group, str(override.input_line).partition("=")[2], options)
    search = ["hydra.searchpath=[pkg://optforge.conf]"] if folder else []
    if folder and name == "config":  # then the folder has only options
        search, folder = [f"hydra.searchpath=[{json.dumps(f'file://{folder.resolve()}', ensure_ascii=False)}]"], None
    with _own_hydra(folder), short_errors():
        try:
            return compose(name, [*search, *overrides], return_hydra_config=with_hydra)
        except HydraException:
            choices = [text for text, item in zip(overrides, parsed, strict=True) if item.key_or_group in JOB_GROUPS]
            known = [text for text in choices if name != "recipe" or text.partition("=")[0] in GROUPS]
            _name_unknown_key(parsed, _dotted_keys(OmegaConf.to_container(compose(name, [*search, *known]))))
            raise


def _name_unknown_key(overrides: Sequence[Override], keys: list[str]) -> None:
    lines = [override.input_line for override in overrides]
    for override in overrides:
        key = override.key_or_group
        plain = not (override.is_add() or override.is_force_add() or override.is_hydra_override())
        if plain and key not in (*keys, "sweep"):
            takes_more = ".config." in key or ".lora." in key or f"{key.partition('.')[0]}=custom" in lines
            fix = f"To add it, write +{override.input_line}" if takes_more else _suggest_key(key, keys)
            raise RecipeError(f"Unknown key '{key}'. {fix}") from None


def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except OverrideParseException:
        if "=" not in text:
            raise RecipeError(f"'{text}' is not of the form key=value. See --help for the keys.") from None
        raise RecipeError(f"Hydra cannot read '{text}'. Quote the value: {_quoted(text)}") from None


def group_options(group: str, folder: Path | None = None) -> list[str]:
    names = [entry.name for entry in (files("optforge.conf") / group).iterdir()]
    names += [path.name for path in (folder / group).glob("*.yaml")] if folder else []
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        raise RecipeError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from None
    except (HydraException, OmegaConfBaseException) as error:
        text = str(error).partition("Config search path")[0].strip() or first_line(error)
        for (plugin, extra), missing in _PLUGINS.items():
            if re.search(f"(find|load) 'hydra/{missing}'", text):
                text = f'That needs {plugin}. Install it: pip install {plugin}, or pip install ".[{extra}]".'
        raise RecipeError(text) from None
    except RecipeError:
        raise
    except ValueError as error:  # what Hydra raises for `group: off`, which YAML reads as false
        raise RecipeError(f"The config cannot be composed: {first_line(error)}. A disabled option is `none`.") from None


@contextmanager
def _own_hydra(folder: Path | None) -> Iterator[None]:
    """Works inside a user's running Hydra app too, and leaves it as it was."""
    state = GlobalHydra.instance()
    running, state.hydra = state.hydra, None
    try:
        initialize = initialize_config_dir if folder else initialize_config_module
        with initialize(str(folder.resolve()) if folder else "optforge.conf", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = running


def _quoted(text: str) -> str:
    key, _, value = text.partition("=")
    return f"\"{key}='{value}'\"" if "'" not in value else f'"{key}=\\"{value}\\""'


def _dotted_keys(node: Any, prefix: str = "") -> list[str]:
    if not isinstance(node, dict):
        return []
    return [key for name in node for key in (f"{prefix}{name}", *_dotted_keys(node[name], f"{prefix}{name}."))]


def _suggest_key(key: str, keys: list[str]) -> str:
    group = key.rpartition(".")[0]
    nested = [name for name in keys if name.endswith(f".{key}")]
    siblings = [name for name in keys if name.rpartition(".")[0] == group]
    return suggest(key, nested or siblings or keys)
