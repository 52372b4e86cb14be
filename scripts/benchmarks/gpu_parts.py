"""The parts of scripts/gpu_check: real jobs on text, the CUDA tests, and the GPU suites of suites.py and plans.py.

gpu_check.py runs each part in a process of its own. A part writes each row of the table as soon as it has it.
"""

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module, util
from pathlib import Path
from typing import Any

from .gpu_bundle import ROOT
from .gpu_check import last_line, write_row

Write = Callable[..., None]
_NCCL_TESTS = ROOT / "tests/cuda/test_cuda_nccl.py"
_TEST_SECONDS = 240
_MOST_WORKERS = 8
# A captured step cannot be sharded, so these are two jobs.
TEXT_JOBS = (
    "precision=bf16 sharding=hybrid compile_mode=default",
    "precision=bf16 cuda_graphs=step compile_mode=default",
)


def train_on_text(write: Write, texts: Path | None, jobs: Iterable[str] = TEXT_JOBS) -> None:
    """Runs each job from the command line, as a user does, and checks that its loss falls."""
    files = {"data.path": texts / "train.txt", "data.val_path": texts / "validation.txt"} if texts else {}
    data = [f"{key}={json.dumps(str(file), ensure_ascii=False)}" for key, file in files.items() if file.exists()]
    if data:
        data.insert(0, "data=text")
    for job in jobs:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            what = f"{job}, on {'the bundled' if data else 'the built-in'} text"
            arguments = [*job.split(), *data, f"hydra.run.dir={folder}"]
            done = subprocess.run([sys.executable, "-m", "optforge", *arguments], stderr=subprocess.PIPE, text=True)
            print(done.stderr)
            file = folder / "results.json"
            results = json.loads(file.read_text()) if file.exists() else {}
            if done.returncode:
                print(*(log.read_text() for log in sorted(folder.glob("rank*.log"))), sep="\n")
                write(what, (results.get("reason") or last_line(done.stderr))[:200], "", "FAILED")
                continue
            losses = results["metrics"]["losses"]
            runs = len(list(folder.glob("wandb/offline-run-*")))
            first = losses[0]
            last = statistics.mean(losses[-3:])
            speed = results["metrics"]["tokens_per_s"]
            found = f"loss {first:.2f} to {last:.2f}, {runs} W&B run, {speed:,.0f} tokens/s"
            replayed_if_asked = "cuda_graphs" not in job or results["applied"]["replays"] > 0
            good = last < first - 1 and runs == 1 and replayed_if_asked
            write(what, found, "falls by 1, 1 run", "met" if good else "MISSED")


class _Rows:
    """A pytest plugin that writes a row for each test."""

    def __init__(self, write: Write) -> None:
        self.write = write

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._add(report, f"{getattr(report, 'duration', 0):.0f} s")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._add(report, "")

    def _add(self, report: Any, measured: str) -> None:
        if report.failed:
            # pytest prints failures only at its end, which may never be reached.
            print(f"\n{report.nodeid}\n{report.longreprtext}")
            crash = getattr(report.longrepr, "reprcrash", None)
            measured = (crash.message if crash else last_line(report.longreprtext))[:160]
        self.write(report.nodeid.removeprefix("tests/"), measured, "", "FAILED" if report.failed else report.outcome)


def run_tests(write: Write, files: Sequence[Path], *options: str) -> None:
    """Runs the CUDA tests in `files` side by side. One that crashes or hangs fails, and the others go on."""
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if util.find_spec("xdist"):
        workers = min(_MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) // 2))
        hangs = f"-ofaulthandler_timeout={_TEST_SECONDS}", "-ofaulthandler_exit_on_timeout=true"
        options = "-p", "xdist.plugin", f"-n{workers}", "--maxschedchunk=1", *hangs, *options
    usual = "-m", "cuda", "-p", "no:cacheprovider", "--tb=short", "--continue-on-collection-errors"
    code = pytest.main([*usual, *options, *map(str, files)], [_Rows(write)])
    if code > pytest.ExitCode.TESTS_FAILED:
        raise SystemExit(f"pytest ended with {pytest.ExitCode(code).name}")


def cuda_test_files() -> list[Path]:
    """Returns the files that have CUDA tests. The other files may import packages that a bundle lacks."""
    marked = re.compile(r"mark\.cuda|test_graphs import .*\bdevice\b")
    return [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if marked.search(file.read_text())]


def check_ready() -> None:
    """Checks all that needs no GPU: that the parts' imports work, and that their tests can be collected."""
    for module in (
        "optforge.cli",
        "optforge.tasks.train",
        "optforge.tasks.plan",
        "benchmarks.suites",
        "benchmarks.plans",
    ):
        import_module(module)
    for module in ("wandb", "deepspeed", "accelerate", "peft", "torchao", "transformers.models.gpt2.modeling_gpt2"):
        import_module(module)
    rows: list[tuple[str, ...]] = []
    run_tests(lambda *row: rows.append(row), cuda_test_files())  # Without a GPU each test is skipped.
    for name, cause, _, outcome in rows:
        if outcome == "FAILED":
            raise SystemExit(f"{name}: {cause}")
    print(f"every package imports, and {len(rows)} CUDA tests are found.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--texts", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    write = functools.partial(write_row, options.table, options.part)
    targets = []
    match options.part:
        case "ready":
            check_ready()
        case "text":
            train_on_text(write, options.texts)
        case "correctness":
            run_tests(write, [file for file in cuda_test_files() if file != _NCCL_TESTS])
        case "nccl":
            run_tests(write, [_NCCL_TESTS])
        case "plan":
            targets = import_module("benchmarks.plans").check_model("tiny_gpt")
        case suite:
            targets = import_module("benchmarks.suites").GPU_SUITES[f"gpu_{suite}"](options.rounds)
    for target in targets:
        write(*target.row())


if __name__ == "__main__":
    main()
