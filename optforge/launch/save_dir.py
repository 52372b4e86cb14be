"""Keeps the jobs that are given one save.dir apart: those of a sweep, and those that run at the same time."""

import re
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from optforge.checkpoint.folder import is_checkpoint
from optforge.errors import RecipeError
from optforge.reporting.secrets import redacted

_LONGEST_NAME = 100


def own_save_dir(save_dir: str, as_written: str, swept: Sequence[str]) -> str:
    """Returns the checkpoint folder for one job of a sweep, such as "checkpoints/precision=bf16,seed=1".

    The subfolder is named by the swept values, so that the same job finds it again under `resume=auto`. A save.dir that
    already differs from job to job stays as it is.

    Args:
        save_dir: The resolved value of save.dir.
        as_written: That value before its interpolations were resolved.
        swept: The overrides that set this job apart in the sweep.
    """
    overrides = [text.lstrip("+") for text in swept]
    keys = [text.partition("=")[0] for text in overrides]
    interpolations = re.findall(r"\$\{([^}]*)\}", as_written)
    already_differs = "save.dir" in keys or any(name.startswith(("hydra", *keys)) for name in interpolations)
    if not swept or already_differs:
        return save_dir

    full_name = ",".join(overrides)
    name = re.sub(r"[^A-Za-z0-9_.=,+-]", "_", redacted(full_name))[:_LONGEST_NAME]
    if name != full_name:
        # Two jobs may differ only in what was replaced or cut off, so a checksum of the full name keeps them apart.
        name += f"-{zlib.crc32(full_name.encode(errors='replace')):08x}"
    return str(Path(save_dir, name))


def claim_save_dir(config: dict[str, Any], cleanup: ExitStack) -> None:
    """Locks a training's save.dir until `cleanup` ends, and refuses the job if another one holds that lock.

    It does not wait for the lock, because under `resume=auto` this job would then adopt the other one's weights. Any
    other problem with the folder is left for the ranks to report, which have a lock of their own on it.
    """
    save = config.get("save")
    if config.get("task") != "train" or not isinstance(save, dict) or not save.get("dir"):
        return
    folder = Path(str(save["dir"])).expanduser().absolute()
    if is_checkpoint(folder):
        return
    with suppress(OSError):
        try:
            cleanup.enter_context(FileLock(folder / ".job.lock", timeout=0))
        except Timeout:
            raise RecipeError(f"Another job is saving in {folder}. Give this one its own save.dir.") from None
