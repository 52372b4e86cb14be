"""The command line."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from optforge.errors import RecipeError
from optforge.recipe.loading import JOB_GROUPS, compose_config, parse_override, short_errors
from optforge.recipe.user_files import check_yaml_files
from optforge.tasks.job import run_job, under_torchrun

_EXIT_CODES = {"ok": 0, "refused": 2, "interrupted": 130}


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which measures memory, would announce itself
    statuses: list[str] = []

    @hydra.main(config_path="pkg://optforge.conf", config_name="config", version_base="1.3")
    def job(cfg: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        config = cast(dict[str, Any], OmegaConf.to_container(cfg, resolve=True))
        config["choices"] = {
            group: name for group, name in hydra_config.runtime.choices.items() if "hydra/" not in group
        }
        sweeping = hydra_config.mode == RunMode.MULTIRUN
        statuses.append(run_job(config, Path(hydra_config.runtime.output_dir), isolate=sweeping))
        if statuses[-1] == "interrupted":
            raise KeyboardInterrupt

    try:
        sys.argv[1:] = _checked_arguments(sys.argv[1:])
        job()
    except RecipeError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            return  # the first rank says it, and torchrun would stop that one if this one failed sooner
        print(f"optforge: {error}", file=sys.stderr)
        sys.exit(_EXIT_CODES["refused"])
    except KeyboardInterrupt:
        sys.exit(_EXIT_CODES["interrupted"])
    # A sweep may hold recipes that are refused, as long as one ran and none crashed.
    failures = [status for status in statuses if status != "ok" and not (status == "refused" and "ok" in statuses)]
    sys.exit(_EXIT_CODES.get(failures[-1], 1) if failures else 0)


def _checked_arguments(arguments: list[str]) -> list[str]:
    """Composes the config once before Hydra does, to word its errors. Returns the arguments for Hydra."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn", default="config")
    for flag in (("--cfg", "-c"), ("--package", "-p"), ("--info", "-i")):
        parser.add_argument(*flag, nargs="?", const="all")
    known, flags = parser.parse_known_intermixed_args(arguments)
    if {"--help", "-h", "--hydra-help", "--version", "--shell-completion", "-sc"} & set(flags):
        return arguments
    if unknown := [flag for flag in flags if flag not in ("--resolve", "--run", "-r")]:
        raise RecipeError(f"Unknown flag {unknown[0]}. Settings are written key=value, with no dashes. See --help.")
    overrides = [parse_override(text) for text in known.overrides]
    if known.config_dir:
        check_yaml_files(known.config_dir, known.config_name, {*JOB_GROUPS, *(o.key_or_group for o in overrides)})
    sweeps = known.multirun or "hydra.mode=MULTIRUN" in known.overrides
    if sweeps and under_torchrun():
        raise RecipeError("A sweep starts its own ranks. Run it with python -m optforge, not torchrun.")
    choices = [_values(override) if sweeps else [str(override.input_line)] for override in overrides]
    firsts = [values[0] for values in choices if values]
    others = [value for values in choices for value in values[1:] if value.partition("=")[0] in JOB_GROUPS]
    for extra in ([], *([value] for value in others)):
        with short_errors():
            OmegaConf.resolve(compose_config(known.config_name, firsts + extra, known.config_dir))

    rebuilt = [*flags, f"--config-name={known.config_name}", *["--multirun"] * known.multirun]
    rebuilt += [f"--{name}={value}" for name in ("cfg", "package", "info") if (value := getattr(known, name))]
    rebuilt += [f"--config-dir={known.config_dir}"] if known.config_dir else []
    if under_torchrun() and os.environ["RANK"] != "0":  # the first rank makes the one output folder
        own = [text for text in known.overrides if not text.startswith("hydra.run.dir")]
        return [*rebuilt, *own, "hydra.run.dir=.", "hydra.output_subdir=null"]
    return [*rebuilt, *known.overrides]


def _values(override: Any) -> list[str]:
    """The single overrides that a swept one stands for, as far as they can be listed here."""
    if not override.is_sweep_override():
        return [override.input_line]
    key = override.input_line.partition("=")[0]
    listable = override.is_choice_sweep() and "glob(" not in override.input_line
    return [f"{key}={value}" for value in override.sweep_string_iterator()] if listable else []
