"""results.json."""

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


@dataclass(frozen=True)
class Origin:
    """How a job was asked for."""

    arguments: list[str] = field(default_factory=list)  # that run it again, alone
    sweep: str | None = None
    number: int = 0
    swept: list[str] = field(default_factory=list)  # the overrides that set it apart in its sweep


def new_results(config: dict[str, Any], origin: Origin) -> dict[str, Any]:
    system = {"python": platform.python_version(), "platform": platform.platform(), "commit": _commit()}
    for package in _PACKAGES:
        try:
            system[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    results = {"format": FORMAT, "status": "ok", "arguments": origin.arguments, "config": config}
    results |= {"sweep": {"name": origin.sweep, "job": origin.number}} if origin.sweep else {}
    return results | {"applied": {}, "system": system, "metrics": {}}


def write_results(results: dict[str, Any], folder: Path) -> Path:
    """Whole or not at all."""
    draft = folder / ".results.json.draft"
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        json.dump(_strict(redacted(results)), file, indent=2, ensure_ascii=False, default=str)
        file.flush()
        os.fsync(file.fileno())
    return draft.replace(folder / "results.json")


def read_results(file: Path) -> dict[str, Any]:
    try:
        results = json.loads(file.read_bytes())  # from bytes, json finds the encoding
    except (OSError, ValueError, RecursionError) as error:
        raise RecipeError(f"{file} is damaged ({first_line(error)}).") from None
    version = results.get("format") if isinstance(results, dict) else None
    if type(version) is not int:
        raise RecipeError(f"{file} is not optforge's: it has no format number.")
    if version > FORMAT:
        raise RecipeError(f"{file} has format {version}, and this optforge reads up to {FORMAT}. Upgrade optforge.")
    required = {"status": str, "config": dict, "metrics": dict}
    for key, kind in (required | {"applied": dict, "system": dict, "sweep": dict, "arguments": list}).items():
        if not isinstance(results.get(key, None if key in required else kind()), kind):
            raise RecipeError(f"{file} is damaged (its '{key}' is missing or of the wrong type).")
    return results


def read_all_results(paths: Iterable[Path]) -> tuple[list[tuple[Path, dict[str, Any]]], list[str]]:
    """Every results.json at or under the paths, once each, and what is wrong with those that cannot be read."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise RecipeError(f"compare.paths: {path} does not exist (looked from {Path.cwd()}).")
        files |= {file.resolve(): file for file in (sorted(path.rglob("results.json")) if path.is_dir() else [path])}
    found, damaged = [], []
    for file in files.values():
        try:
            found.append((file, read_results(file)))
        except RecipeError as error:
            damaged.append(str(error))
    return found, damaged


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _commit() -> str | None:
    """Of the repository that the job was started in."""
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return found.stdout.strip()
