"""A cache of folders on the disk, such as tokenized data. Each is built once, and appears complete or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from optforge.errors import RecipeError

_FORMAT = 2  # Raise this whenever the same key would give other contents.


def cached(key: tuple[object, ...], build: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for `key`, and builds it first if it does not exist.

    Several processes may ask at once. One of them builds the folder, and the others wait for it.

    Args:
        key: Everything that the contents depend on. Its `repr` is hashed, so that has to be the same in every process.
        build: Writes the contents into the empty folder that it is given.
    """
    root = _cache_root()
    folder = root / hashlib.sha256(repr((_FORMAT, *key)).encode()).hexdigest()[:32]
    if folder.exists():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _build_atomically(folder, build)
    except OSError as error:
        raise RecipeError(
            f"The cache in {root} cannot be written: {error.strerror}. Set OPTFORGE_CACHE to another folder."
        ) from None
    return folder


def _cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OPTFORGE_CACHE") or user_cache / "optforge")


def _build_atomically(folder: Path, build: Callable[[Path], None]) -> None:
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)  # A process that was killed may have left one.
    draft.mkdir()
    try:
        build(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
