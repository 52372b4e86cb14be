"""Runs optforge's command line and reads the results."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


def run_job(*overrides: str) -> dict[str, Any]:
    """Runs one job in a new process and a temporary folder, and returns the content of its results.json."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-m", "optforge", "logger=none", f"hydra.run.dir={folder}", *overrides]
        done = subprocess.run(arguments, capture_output=True, text=True)
        results = Path(folder, "results.json")
        if not results.exists():
            raise SystemExit(done.stderr)
        return json.loads(results.read_text())


@contextmanager
def cold_caches() -> Iterator[None]:
    """Gives the block empty caches, so that nothing gains from what was compiled or timed before."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", OPTFORGE_CACHE=f"{folder}/own"),
    ):
        yield
