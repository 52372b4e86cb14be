"""Folders that are built once, under a key, and appear whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from optforge.errors import RecipeError

_FORMAT = 2  # raised whenever the same key would now give other contents


def cached(key: tuple[object, ...], build: Callable[[Path], None]) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "optforge"
    root = Path(os.environ.get("OPTFORGE_CACHE") or default)
    folder = root / hashlib.sha256(repr((_FORMAT, *key)).encode()).hexdigest()[:32]
    if folder.exists():
        return folder
    draft = folder.with_suffix(".draft")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # one rank builds, and the others find it done
            if not folder.exists():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                try:
                    build(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise RecipeError(
            f"The cache in {root} cannot be written: {error.strerror}. Set OPTFORGE_CACHE to another folder."
        ) from None
    return folder
