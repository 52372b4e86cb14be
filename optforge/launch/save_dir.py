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
    """For a job of a sweep. It is named by the swept values, so that the same job finds it again under resume=auto.

    A save.dir that already differs from job to job stays as it is.
    """
    keys = [text.lstrip("+").partition("=")[0] for text in swept]
    references = re.findall(r"\$\{([^}]*)\}", as_written)
    varies = any(each.startswith(("hydra", *keys)) for each in references)
    if not swept or "save.dir" in keys or varies:
        return save_dir
    text = ",".join(each.lstrip("+") for each in swept)
    name = re.sub(r"[^A-Za-z0-9_.=,+-]", "_", redacted(text))[:_LONGEST_NAME]
    if name != text:
        name += f"-{zlib.crc32(text.encode(errors='replace')):08x}"
    return str(Path(save_dir, name))


def claim_save_dir(config: dict[str, Any], closing: ExitStack) -> None:
    """Refuses at once while another job's launcher has the folder. Waiting would end in adopting that job's weights.

    Whatever else is wrong with the folder is told by the ranks, which have a lock of their own on it.
    """
    save = config.get("save")
    if config.get("task") != "train" or not isinstance(save, dict) or not save.get("dir"):
        return
    folder = Path(str(save["dir"])).expanduser().absolute()
    if is_checkpoint(folder):
        return
    with suppress(OSError):
        try:
            closing.enter_context(FileLock(folder / ".job.lock", timeout=0))
        except Timeout:
            raise RecipeError(f"Another job is saving in {folder}. Give this one its own save.dir.") from None
