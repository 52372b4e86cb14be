"""Reads the command line before Hydra does, to word its errors and to learn whether it is a sweep."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from optforge.errors import RecipeError
from optforge.launch.run_job import under_torchrun
from optforge.launch.sweep import Sweep
from optforge.recipe.loading import JOB_GROUPS, compose_config, parse_override, short_errors
from optforge.recipe.objective import direction
from optforge.recipe.user_files import check_yaml_files

_ONLY_SHOW = ("cfg", "package", "info")


@dataclass(frozen=True)
class Arguments:
    for_hydra: list[str]
    config_flags: tuple[str, ...] = ()  # those that name the user's own config
    sweep: Sweep | None = None


def read_arguments(arguments: list[str]) -> Arguments:
    known, flags = _parser().parse_known_intermixed_args(arguments)
    if {"--help", "-h", "--hydra-help", "--version", "--shell-completion", "-sc"} & set(flags):
        return Arguments(arguments)
    if unknown := [flag for flag in flags if flag not in ("--resolve", "--run", "-r")]:
        raise RecipeError(f"Unknown flag {unknown[0]}. Settings are written key=value, with no dashes. See --help.")
    overrides = [parse_override(text) for text in known.overrides]
    if known.config_dir:
        check_yaml_files(known.config_dir, known.config_name, {*JOB_GROUPS, *(o.key_or_group for o in overrides)})

    def composed(lines: list[str]) -> Any:
        with short_errors():
            config = compose_config(known.config_name, lines, known.config_dir, with_hydra=True)
            for key in config:
                if key != "hydra" and OmegaConf.is_config(config[key]):
                    OmegaConf.resolve(config[key])
        return config

    choices = [_values(override) for override in overrides]
    firsts = [values[0] for values in choices if values]
    config = composed(firsts)
    sweeps = known.multirun or getattr(config.hydra.mode, "name", None) == "MULTIRUN"
    swept = [override for override in overrides if override.is_sweep_override()]
    if swept and not sweeps:
        composed(known.overrides)  # says how to sweep or to quote
    for value in (value for values in choices for value in values[1:] if value.partition("=")[0] in JOB_GROUPS):
        composed([*firsts, value])

    config_flags = [f"--config-dir={known.config_dir}"] if known.config_dir else []
    config_flags += [f"--config-name={known.config_name}"] if known.config_name != "config" else []
    shown = [f"--{name}={value}" for name in _ONLY_SHOW if (value := getattr(known, name))]
    for_hydra = [*flags, *config_flags, *shown, *(["--multirun"] if known.multirun else []), *known.overrides]
    sweep = None
    if sweeps and not shown:
        if under_torchrun():
            raise RecipeError("A sweep starts its own ranks. Run it with python -m optforge, not torchrun.")
        direction(config.objective)
        with short_errors():
            sweep = Sweep.of(config, {override.key_or_group: str(override.input_line) for override in swept})
        for_hydra.append(f"hydra.sweep.dir={_quoted(sweep.folder)}")  # its time stamp is now fixed
    elif not sweeps and not shown and "submitit" in config.hydra.launcher._target_:
        raise RecipeError("Hydra hands only sweeps to a launcher. Add -m, even for one job.")
    elif under_torchrun() and os.environ["RANK"] != "0":  # the first rank makes the one output folder
        for_hydra += ["hydra.run.dir=.", "hydra.output_subdir=null"]
    return Arguments(for_hydra, tuple(config_flags), sweep)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn", default="config")
    for name in _ONLY_SHOW:
        parser.add_argument(f"--{name}", f"-{name[0]}", nargs="?", const="all")
    return parser


def _values(override: Any) -> list[str]:
    """The single overrides that a swept one stands for, as far as they can be listed here."""
    if not override.is_sweep_override():
        return [override.input_line]
    key = override.input_line.partition("=")[0]
    listable = override.is_choice_sweep() and "glob(" not in override.input_line
    return [f"{key}={value}" for value in override.sweep_string_iterator()] if listable else []


def _quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "\\'") + "'"
