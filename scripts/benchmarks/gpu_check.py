"""The CUDA tests, the GPU benchmarks and a plan against a sweep, each in a process of its own and in limited time."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.race import markdown
from benchmarks.suites import GPU_SUITES, HEADER

Row = tuple[str, ...]


def _start(arguments: list[str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("w") as file:
        return subprocess.Popen(
            [sys.executable, *arguments], stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )


def _finished(process: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        process.wait(max(0.0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return False
    return True


def _tests(logs: Path, deadline: float) -> list[Row]:
    """Side by side, since nothing here is timed."""
    files = [file for file in sorted(Path("tests").glob("test_*.py")) if "mark.cuda" in file.read_text()]
    running = {
        file: _start(
            ["-m", "pytest", "-m", "cuda", str(file), f"--junitxml={logs / file.stem}.xml"], logs / f"{file.stem}.log"
        )
        for file in files
    }
    rows: list[Row] = []
    for file, process in running.items():
        report = logs / f"{file.stem}.xml"
        if not _finished(process, deadline) or not report.exists():
            rows.append((str(file), "", "all pass", "OUT OF TIME" if process.returncode is None else "CRASHED"))
            continue
        cases = list(ElementTree.parse(report).iter("testcase"))
        failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
        passed = len(cases) - len(failed) - sum(case.find("skipped") is not None for case in cases)
        rows.append((str(file), f"{passed} of {len(cases)}", "all pass", "met" if passed == len(cases) else "FAILED"))
        rows += [(f"  {case.get('name')}", "", "", "FAILED") for case in failed]
    return rows


def _benchmark(module: str, name: str, argument: object, logs: Path, deadline: float) -> list[Row]:
    log, rows = logs / f"{name}.log", f"[target.row() for target in {name}({argument!r})]"
    code = f"import json; from benchmarks.{module} import {name}; print(json.dumps({rows}))"
    process = _start(["-c", code], log)
    if not _finished(process, deadline) or process.returncode:
        return [(name, "", "", "OUT OF TIME" if process.returncode is None else "CRASHED")]
    return [
        tuple(row) for row in json.loads(next(line for line in log.read_text().splitlines() if line.startswith("[[")))
    ]


def main() -> None:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="of each benchmark")
    parser.add_argument("--seconds", type=int, default=465, help="for the tests and the benchmarks")
    parser.add_argument("--plan-seconds", type=int, default=570, help="then for a plan against a sweep; 0 skips it")
    parser.add_argument("--logs", type=Path, help="folder for the full output; a temporary one by default")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(
            "gpu_check needs a CUDA GPU, and torch sees none. Nothing was run; scripts/test covers the CPU."
        )
    logs = options.logs or Path(tempfile.mkdtemp(prefix="optforge-gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    rows = _tests(logs, started + 0.45 * options.seconds)
    for name in reversed(GPU_SUITES):  # the quickest first
        rows += _benchmark("suites", name, options.rounds, logs, started + options.seconds)
    if options.plan_seconds:
        rows += _benchmark("plans", "check_model", "tiny_gpt", logs, time.monotonic() + options.plan_seconds)
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {time.monotonic() - started:.0f} s. Logs: {logs}\n"
    )
    print(markdown([HEADER, *rows]))
    raise SystemExit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
