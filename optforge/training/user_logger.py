"""The `logger` argument of apply_recipe."""

import atexit
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError
from optforge.recipe.job import LoggerSettings
from optforge.recipe.schema import parse, unparse
from optforge.reporting.wandb_logger import WandbLogger, log_row
from optforge.techniques.patches import Patches
from optforge.training.step_log import Row, StepLog
from optforge.training.update import Updater


def open_log(logger: Any, updater: Updater, patches: Patches) -> StepLog | None:
    """`logger` is "wandb", a mapping of the logger's keys, or a W&B run that stays the user's to finish."""
    if logger is None or logger == "none":
        return None
    settings = None
    if logger == "wandb" or isinstance(logger, Mapping):
        settings = parse(LoggerSettings, {} if logger == "wandb" else dict(logger), "logger.")
    elif not hasattr(logger, "log"):
        raise RecipeError(
            f'logger={logger!r} is not known. Pass "wandb", a mapping such as {{"project": ...}} or a run.'
        )
    if updater.backend.mesh.all_ranks.rank != 0 or (settings and settings.kind == "none"):
        return None
    own = WandbLogger(settings, unparse(updater.backend.recipe), Path.cwd()) if settings else None

    def emit(row: Row) -> None:
        own.log(row) if own else log_row(logger, row)

    def finish() -> None:
        atexit.unregister(finish)
        log.flush()
        if own:
            own.finish({}, ok=sys.exception() is None and not hasattr(sys, "last_value"))

    log = StepLog(updater, emit)
    atexit.register(finish)
    patches.callback(finish)
    return log
