"""A checkpoint's folder: its manifest, and how it appears and disappears in one step.

A crash at any moment must leave a complete checkpoint, the old one or the new one. So `step-00000100` is saved thus:

    1. `prepare` makes the hidden folder `.step-00000100.draft`, and the ranks write into it.
    2. `publish` adds the manifest, and renames any old `step-00000100` to `.step-00000100.replaced`.
    3. It renames the draft to `step-00000100`, and deletes the replaced one.

After a crash between the two renames, readers take the replaced one.
"""

import hashlib
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError

FORMAT = 2  # From 2 on, the manifest's "base" may stand in for frozen weights.
MANIFEST = "checkpoint.json"
DCP_METADATA = ".metadata"
STATE_FILE = "state.pt"


class DamagedError(RecipeError):
    """A checkpoint's files are not as they were written. With no `folder`, `problem` is the complete message."""

    def __init__(self, problem: str, folder: Path | None = None) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {problem}." if folder else problem)


def step_name(step: int) -> str:
    """Returns the name of a job's checkpoint after that many steps."""
    return f"step-{step:08d}"


def rank_file(rank: int) -> str:
    """Returns the name of the file with that rank's own state."""
    return f"rank{rank}.pt"


def draft_of(folder: Path) -> Path:
    """Returns where the checkpoint is written before it is complete."""
    return folder.with_name(f".{folder.name}.draft")


def replaced_of(folder: Path) -> Path:
    """Returns where the old checkpoint lies while a new one takes its place."""
    return folder.with_name(f".{folder.name}.replaced")


def fingerprint(file: Path) -> dict[str, Any]:
    """Returns the file's entry for the manifest, which is its size and its SHA-256."""
    with file.open("rb") as opened:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(opened, "sha256").hexdigest()}


def write_durably(file: Path, content: bytes) -> None:
    """Writes the file, and returns only when it is on the disk."""
    with file.open("wb") as opened:
        opened.write(content)
        opened.flush()
        os.fsync(opened.fileno())


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the checked manifest. That of an older format is completed to the current one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format"])
    except (OSError, ValueError, TypeError, KeyError):
        raise DamagedError(f"its {MANIFEST} is missing or cannot be read", folder) from None
    if version > FORMAT:
        raise RecipeError(
            f"The checkpoint {folder} has format {version}, and this optforge reads up to format {FORMAT}. "
            "Upgrade optforge."
        )
    stored_digest = manifest.pop("sha256", None)
    if stored_digest != _digest(manifest):
        raise DamagedError(f"its {MANIFEST} was altered", folder)
    manifest.setdefault("base", {"name": None, "quantization": "none", "weights": {}})  # Format 1 has all weights.
    return manifest


def check_files(folder: Path, files: dict[str, Any]) -> None:
    """Raises `DamagedError` unless the files match these entries of the manifest, which are by name."""
    for name, wanted in files.items():
        file = folder / name
        points_outside = Path(name).name != name
        if points_outside or not file.is_file():
            raise DamagedError(f"{name} is missing", folder)
        size = file.stat().st_size
        if size != wanted["bytes"]:
            raise DamagedError(f"{name} has {size:,} of its {wanted['bytes']:,} bytes", folder)
        if fingerprint(file) != wanted:
            raise DamagedError(f"{name} was altered", folder)


def file_stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns each file's size and time of change, which show cheaply that a checked folder is still the same."""
    return {file.name: (file.stat().st_size, file.stat().st_ctime_ns) for file in folder.glob("*")}


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint, though perhaps a damaged one."""
    return (folder / MANIFEST).exists() or (folder / DCP_METADATA).exists()


def checkpoints_in(folder: Path) -> list[Path]:
    """Returns the checkpoints directly inside the folder, the newest first."""
    if not folder.is_dir():
        return []
    found = [child for child in sorted(folder.iterdir()) if is_checkpoint(child) and not child.name.startswith(".")]
    return sorted(found, key=_step_of, reverse=True)


def candidates_at(folder: Path) -> list[Path]:
    """Returns the checkpoint at `folder`, or else those in it or in its job's `checkpoints`, the newest first."""
    if not folder.exists():  # A crash may have come between the two renames.
        folder = replaced_of(folder)
    if is_checkpoint(folder):
        return [folder]
    return checkpoints_in(folder) or checkpoints_in(folder / "checkpoints")


def prepare(folder: Path) -> None:
    """Makes an empty draft, unless `folder` holds something that a checkpoint should not replace."""
    if not folder.exists() and replaced_of(folder).exists():
        replaced_of(folder).rename(folder)
    if folder.exists():
        is_empty_folder = folder.is_dir() and not os.listdir(folder)
        if not is_empty_folder and not is_checkpoint(folder):
            raise RecipeError(f"{folder} exists and is not a checkpoint. Save to a new or an empty folder.")
    for leftover in (draft_of(folder), replaced_of(folder)):
        shutil.rmtree(leftover, ignore_errors=True)
    draft_of(folder).mkdir(parents=True)


def publish(folder: Path, manifest: dict[str, Any]) -> None:
    """Writes the manifest and turns the draft into the checkpoint. One that it replaces stays readable until then."""
    draft = draft_of(folder)
    # The digest has to be that of the manifest as it will be read, with lists for tuples and text for keys.
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))
    write_durably(draft / MANIFEST, json.dumps({**manifest, "sha256": _digest(manifest)}).encode())
    if folder.exists():
        _copy_users_files(folder, draft)
    _sync(draft)

    if folder.exists():
        folder.rename(replaced_of(folder))
    draft.rename(folder)
    _sync(folder.parent)
    shutil.rmtree(replaced_of(folder), ignore_errors=True)


def remove(folder: Path) -> None:
    """Deletes a checkpoint. It is hidden first, so that a half-deleted one is never seen."""
    hidden = draft_of(folder)
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    shutil.rmtree(hidden)


def _step_of(folder: Path) -> float:
    """A damaged checkpoint goes by the number in its name. With none it is tried first, so that it gets reported."""
    try:
        return read_manifest(folder)["step"]
    except RecipeError:
        number = re.search(r"\d+$", folder.name)
        return int(number.group()) if number else math.inf


def _copy_users_files(folder: Path, draft: Path) -> None:
    """Carries over what the user has put into the old checkpoint, such as a tokenizer."""
    for entry in folder.iterdir():
        copy = draft / entry.name
        if _is_checkpoint_file(entry.name) or copy.exists():
            continue
        if entry.is_dir():
            shutil.copytree(entry, copy)
        else:
            shutil.copy2(entry, copy)


def _is_checkpoint_file(name: str) -> bool:
    is_rank_file = re.fullmatch(r"rank\d+\.pt", name) is not None
    return name in (MANIFEST, DCP_METADATA, STATE_FILE) or name.endswith(".distcp") or is_rank_file


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _sync(folder: Path) -> None:
    """Waits until the folder's list of files is on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
