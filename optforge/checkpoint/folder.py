"""A checkpoint's folder: its manifest, and how it appears and disappears in one step."""

import hashlib
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError

FORMAT = 2  # from 2 on, the manifest's "base" may stand in for frozen weights
MANIFEST = "checkpoint.json"


class DamagedError(RecipeError):
    def __init__(self, problem: str, folder: Path | None = None) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {problem}." if folder else problem)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.draft")


def replaced_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def fingerprint(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(opened, "sha256").hexdigest()}


def write_durably(file: Path, content: bytes) -> None:
    with file.open("wb") as opened:
        opened.write(content)
        opened.flush()
        os.fsync(opened.fileno())


def read_manifest(folder: Path) -> dict[str, Any]:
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
    if manifest.pop("sha256", None) != _digest(manifest):
        raise DamagedError(f"its {MANIFEST} was altered", folder)
    return {"base": {"name": None, "quantization": "none", "weights": {}}} | manifest


def check_files(folder: Path, files: dict[str, Any]) -> None:
    """`files` has the manifest's fingerprints, by name."""
    for name, wanted in files.items():
        file = folder / name
        if Path(name).name != name or not file.is_file():
            raise DamagedError(f"{name} is missing", folder)
        if file.stat().st_size != wanted["bytes"]:
            raise DamagedError(f"{name} has {file.stat().st_size:,} of its {wanted['bytes']:,} bytes", folder)
        if fingerprint(file) != wanted:
            raise DamagedError(f"{name} was altered", folder)


def file_stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """They change whenever a file is written."""
    return {file.name: (file.stat().st_size, file.stat().st_ctime_ns) for file in folder.glob("*")}


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / ".metadata").exists()


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first."""

    def step_of(child: Path) -> float:
        try:
            return read_manifest(child)["step"]
        except RecipeError:
            return int(named[0]) if (named := re.search(r"\d+$", child.name)) else math.inf

    children = sorted(folder.iterdir()) if folder.is_dir() else []
    return sorted((c for c in children if is_checkpoint(c) and c.name[0] != "."), key=step_of, reverse=True)


def candidates_at(folder: Path) -> list[Path]:
    """The checkpoint at `folder`, or those in it or in its job's folder."""
    if not folder.exists():  # a crash may have come between the two renames that replace a checkpoint
        folder = replaced_of(folder)
    return [folder] if is_checkpoint(folder) else checkpoints_in(folder) or checkpoints_in(folder / "checkpoints")


def prepare(folder: Path) -> None:
    """Makes an empty draft, unless `folder` holds something that a checkpoint should not replace."""
    if not folder.exists() and replaced_of(folder).exists():
        replaced_of(folder).rename(folder)
    if folder.exists():
        names = os.listdir(folder) if folder.is_dir() else [folder.name]
        if names and not {MANIFEST, ".metadata"} & set(names):
            raise RecipeError(f"{folder} exists and is not a checkpoint. Save to a new or an empty folder.")
    for leftover in (draft_of(folder), replaced_of(folder)):
        shutil.rmtree(leftover, ignore_errors=True)
    draft_of(folder).mkdir(parents=True)


def publish(folder: Path, manifest: dict[str, Any]) -> None:
    """Turns the draft into the checkpoint. One that it replaces stays readable until then."""
    draft, manifest = draft_of(folder), json.loads(json.dumps({"format": FORMAT, **manifest}))
    write_durably(draft / MANIFEST, json.dumps({**manifest, "sha256": _digest(manifest)}).encode())
    for entry in folder.iterdir() if folder.exists() else ():
        if (
            not _is_ours(entry.name) and not (draft / entry.name).exists()
        ):  # such as a tokenizer that the user has put there
            (shutil.copytree if entry.is_dir() else shutil.copy2)(entry, draft / entry.name)
    _sync(draft)
    if folder.exists():
        folder.rename(replaced_of(folder))
    draft.rename(folder)
    _sync(folder.parent)
    shutil.rmtree(replaced_of(folder), ignore_errors=True)


def remove(folder: Path) -> None:
    """Hidden first, so that a half-deleted checkpoint is never seen."""
    shutil.rmtree(draft_of(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(draft_of(folder)))


def _is_ours(name: str) -> bool:
    is_rank_file = name.removeprefix("rank").removesuffix(".pt").isdigit() and name.startswith("rank")
    return name in (MANIFEST, ".metadata", "state.pt") or name.endswith(".distcp") or is_rank_file


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
