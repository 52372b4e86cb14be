"""results.json."""

import json
import math
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

FORMAT = 1
_PACKAGES = ("optforge", "torch", "deepspeed", "hydra-core", "wandb", "transformers")


def new_results(config: dict[str, Any]) -> dict[str, Any]:
    system = {"python": platform.python_version(), "platform": platform.platform(), "commit": _commit()}
    for package in _PACKAGES:
        try:
            system[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return {"format": FORMAT, "status": "ok", "config": config, "applied": {}, "system": system, "metrics": {}}


def write_results(results: dict[str, Any], folder: Path) -> Path:
    """Whole or not at all."""
    draft = folder / ".results.json.draft"
    with draft.open("w", encoding="utf-8") as file:
        json.dump(_strict(results), file, indent=2, ensure_ascii=False, default=str)
        file.flush()
        os.fsync(file.fileno())
    return draft.replace(folder / "results.json")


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
