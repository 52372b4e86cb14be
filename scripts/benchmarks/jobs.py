"""Runs optforge's command line and reads the results."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def run_job(*overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-m", "optforge", "logger=none", f"hydra.run.dir={folder}", *overrides]
        done = subprocess.run(arguments, capture_output=True, text=True)
        results = Path(folder, "results.json")
        if not results.exists():
            raise SystemExit(done.stderr)
        return json.loads(results.read_text())
