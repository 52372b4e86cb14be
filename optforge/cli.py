"""The command line."""

import os
import sys
import traceback
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf

from optforge.errors import RecipeError, file_problem
from optforge.launch.arguments import Arguments, read_arguments
from optforge.launch.run_job import run_job
from optforge.launch.save_dir import own_save_dir
from optforge.launch.sweep import join_slurm_tasks
from optforge.recipe.objective import direction, objective_of
from optforge.reporting.results import Origin
from optforge.reporting.secrets import hiding, redact_yaml, redacted

_EXIT_CODES = {"ok": 0, "refused": 2, "interrupted": 130}


def main() -> None:
    with hiding(sys.argv[1:]):
        try:
            _main()
        except OSError as error:  # of a sweep's comparison
            _tell(error)
            sys.exit(1)


def _main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which measures memory, would announce itself
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # and would remark on blocks that are older than it
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and prints no secret in a traceback of its own
    OmegaConf.register_new_resolver("optforge.direction", direction, replace=True)
    try:
        arguments = read_arguments(sys.argv[1:])
    except RecipeError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            return  # the first rank says it, and torchrun would stop that one if this one failed sooner
        print(f"optforge: {redacted(str(error))}", file=sys.stderr)
        sys.exit(_EXIT_CODES["refused"])
    except KeyboardInterrupt:
        sys.exit(_EXIT_CODES["interrupted"])
    sys.argv[1:] = arguments.for_hydra
    status = "ok"

    @hydra.main(config_path="pkg://optforge.conf", config_name="config", version_base="1.3")
    def job(cfg: DictConfig) -> float | None:
        nonlocal status
        results = _run(cfg, arguments)
        status = results["status"]
        if status == "interrupted":
            raise KeyboardInterrupt
        return objective_of(results, arguments.sweep.objective) if arguments.sweep else None

    try:
        job()
    except KeyboardInterrupt:
        status = "interrupted"
    except SystemExit as leaving:  # Hydra has printed why
        if not (arguments.sweep and leaving.code):
            raise
        status = "abandoned"
    except Exception as error:
        _tell(error)
        status = "abandoned"
    if arguments.sweep:
        status = arguments.sweep.finish(status if status in ("interrupted", "abandoned") else None)
    sys.exit(_EXIT_CODES.get(status, 1))


def _tell(error: Exception) -> None:
    if isinstance(error, OSError):
        text = file_problem(error, "its output folder")
    elif isinstance(error, RecipeError | CompactHydraException):
        text = str(error)
    else:
        text = "".join(traceback.format_exception(error))
    print(f"optforge: {redacted(text)}", file=sys.stderr)


def _run(cfg: DictConfig, arguments: Arguments) -> dict[str, Any]:
    """Under a launcher such as submitit, this runs in another process."""
    settings, sweep = HydraConfig.get(), arguments.sweep
    config = cast(dict[str, Any], OmegaConf.to_container(cfg, resolve=True))
    choices = settings.runtime.choices.items()
    config["choices"] = {group: name for group, name in choices if not group.startswith(("hydra/", "sweep"))}
    overrides = [text for text in settings.overrides.task if not (sweep and text.startswith("sweep="))]
    origin = Origin([*arguments.config_flags, *overrides])
    if sweep:
        swept = [text for text in overrides if text.partition("=")[0].lstrip("+") in sweep.keys]
        origin = Origin(origin.arguments, sweep.name, int(settings.job.num), swept)
        if "submitit" in settings.launcher["_target_"]:
            join_slurm_tasks()
    folder = Path(settings.runtime.output_dir)
    unresolved = cast(dict[str, Any], OmegaConf.to_container(cfg))  # it says which variables the job reads
    with hiding(config, unresolved):
        if sweep and config.get("task") == "train" and (save_dir := OmegaConf.select(cfg, "save.dir")):
            config["save"]["dir"] = own_save_dir(str(save_dir), str(unresolved["save"]["dir"]), origin.swept)
        own = (folder / settings.output_subdir).glob("*.yaml") if settings.output_subdir else ()
        for file in (*own, *([sweep.folder / "multirun.yaml"] if sweep else [])):
            redact_yaml(file)
        return run_job(config, folder, origin, bool(sweep and sweep.has_zero))
