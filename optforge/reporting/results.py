"""Writes and reads results.json, the record that every job leaves in its output folder.

Each has the keys "format", "status", "arguments", "config", "applied", "system" and "metrics". A job of a sweep also
has "sweep", a job that did not finish has "reason", and one that was restarted has "failures". Files of earlier
releases have to stay readable; tests/fixtures has one.
"""

import json
import math
import os
import platform
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError, first_line
from optforge.reporting.secrets import redacted

FORMAT = 1
_PACKAGES = ("optforge", "torch", "deepspeed", "hydra-core", "wandb", "transformers")

_REQUIRED_KEYS = {"status": str, "config": dict, "metrics": dict}
_OPTIONAL_KEYS = {"applied": dict, "system": dict, "sweep": dict, "arguments": list}


@dataclass(frozen=True)
class Origin:
    """How a job was asked for.

    Attributes:
        arguments: The command-line arguments that run this job again, on its own.
        sweep: The name of its sweep, if it is part of one.
        number: Its number in that sweep.
        swept: The overrides that set it apart from the other jobs of that sweep.
    """

    arguments: list[str] = field(default_factory=list)
    sweep: str | None = None
    number: int = 0
    swept: list[str] = field(default_factory=list)


def new_results(config: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Returns the results of a job that has not begun."""
    results = {"format": FORMAT, "status": "ok", "arguments": origin.arguments, "config": config}
    if origin.sweep:
        results["sweep"] = {"name": origin.sweep, "job": origin.number}
    results["applied"] = {}
    results["system"] = _system()
    results["metrics"] = {}
    return results


def write_results(results: dict[str, Any], folder: Path) -> Path:
    """Writes results.json without its secrets, and returns its path. The file appears complete or not at all."""
    draft = folder / ".results.json.draft"
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        json.dump(_as_strict_json(redacted(results)), file, indent=2, ensure_ascii=False, default=str)
        file.flush()
        os.fsync(file.fileno())
    return draft.replace(folder / "results.json")


def read_results(file: Path) -> dict[str, Any]:
    """Reads one results.json, and raises a `RecipeError` if it is damaged, foreign or of a newer format."""
    try:
        results = json.loads(file.read_bytes())  # Given bytes, json finds the encoding itself.
    except (OSError, ValueError, RecursionError) as error:
        raise RecipeError(f"{file} is damaged ({first_line(error)}).") from None

    version = results.get("format") if isinstance(results, dict) else None
    if type(version) is not int:
        raise RecipeError(f"{file} is not optforge's: it has no format number.")
    if version > FORMAT:
        raise RecipeError(f"{file} has format {version}, and this optforge reads up to {FORMAT}. Upgrade optforge.")
    for key, expected_type in (_REQUIRED_KEYS | _OPTIONAL_KEYS).items():
        is_checked = key in _REQUIRED_KEYS or key in results
        if is_checked and not isinstance(results.get(key), expected_type):
            raise RecipeError(f"{file} is damaged (its '{key}' is missing or of the wrong type).")
    return results


def read_all_results(paths: Iterable[Path]) -> tuple[list[tuple[Path, dict[str, Any]]], list[str]]:
    """Reads every results.json at or under `paths`, each one once.

    Returns:
        The path and the content of each good file, and a message for each file that cannot be read.
    """
    files_by_real_path: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise RecipeError(f"compare.paths: {path} does not exist (looked from {Path.cwd()}).")
        files = sorted(path.rglob("results.json")) if path.is_dir() else [path]
        for file in files:
            files_by_real_path[file.resolve()] = file

    jobs = []
    problems = []
    for file in files_by_real_path.values():
        try:
            jobs.append((file, read_results(file)))
        except RecipeError as error:
            problems.append(str(error))
    return jobs, problems


def _as_strict_json(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON does not have, with None."""
    if isinstance(value, dict):
        return {key: _as_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _system() -> dict[str, str | None]:
    """Returns the platform, and the version of each package of interest that is installed."""
    system = {"python": platform.python_version(), "platform": platform.platform(), "commit": _commit()}
    for package in _PACKAGES:
        try:
            system[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return system


def _commit() -> str | None:
    """Returns the commit of the git repository that the job was started in, if there is one."""
    try:
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return git.stdout.strip()
