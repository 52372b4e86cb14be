"""scripts/gpu_check: runs the CUDA tests and the GPU benchmarks, part by part, and writes one table of results.

Each part (gpu_parts.py) has a process of its own and a time limit, and appends each row to results.md as soon as it has
it. So a crash or a hang costs only the rest of that part.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .gpu_bundle import DEFAULT_FOLDER, ROOT, unpacked

# The most valuable parts come first, since the time may run out.
PARTS = (
    "text",
    "correctness",
    "nccl",
    "train",
    "lora",
    "fine_tune",
    "published",
    "mixture",
    "families",
    "large",
    "decode",
    "graphs",
    "plan",
)
_PART_SECONDS = 480
_GOOD = ("met", "passed", "skipped")
_PROBE = """
import torch
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "", torch.__version__, sep="\\t")
"""


def write_row(table: Path, *cells: str) -> None:
    """Appends a row straight to the table's file, so that it outlasts a crash or a kill."""
    with table.open("a") as file:
        print("|", " | ".join(" ".join(cell.split()).replace("|", "/") for cell in cells), "|", file=file)


def last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


class Table:
    """The table of results. The parts append rows to its file, and it prints them as they come."""

    def __init__(self, file: Path, title: str) -> None:
        self.file = file
        self.rows = []
        with file.open("a") as text:  # Several commands may share a folder.
            self._position = text.tell()
            text.write(f"\n{title}\n\n| part | what | measured | must be | result |\n|---|---|---|---|---|\n")
        self.show_new()
        self.rows.clear()

    def add(self, *cells: str) -> None:
        write_row(self.file, *cells)
        self.show_new()

    def show_new(self) -> None:
        complete_lines, end, _ = self.file.read_bytes()[self._position :].rpartition(b"\n")
        self._position += len(complete_lines + end)
        for row in complete_lines.decode().splitlines():
            print(row, flush=True)
            self.rows.append(row)

    def bad_rows(self) -> list[str]:
        return [row for row in self.rows if row.split("|")[-2].strip() not in _GOOD]


def run_part(name: str, command: Sequence[str], seconds: float, table: Table) -> None:
    """Runs one part for `seconds` at most, and adds a row if it crashed, hung or wrote nothing."""
    if seconds <= 0:
        table.add(name, "no time was left", "", "", "NOT RUN")
        return
    log = table.file.with_name(f"{name}.log")
    deadline = time.monotonic() + seconds
    before = len(table.rows)
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
            table.show_new()
        code = process.returncode
    finally:
        with suppress(ProcessLookupError):  # This also ends what it left running, which would hold the GPU.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    table.show_new()
    if code is None:
        table.add(name, f"stopped after {seconds:.0f} s", "", "", "OUT OF TIME")
    elif code or len(table.rows) == before:
        last = last_line(log.read_text(errors="replace"))
        table.add(name, f"exit code {code}: {last[:200]}", "", "", "CRASHED")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; by default all, in this order")
    parser.add_argument("--bundle", type=Path, help="from gpu_bundle; by default dist/gpu-bundle, if it is there")
    parser.add_argument(
        "--logs", type=Path, help="for results.md and each part's output; by default a temporary folder"
    )
    parser.add_argument("--rounds", type=int, default=1, help="of each benchmark")
    parser.add_argument("--seconds", type=float, default=math.inf, help="for all parts but plan; each has 480 at most")
    parser.add_argument("--plan-seconds", type=float, default=_PART_SECONDS, help="then for plan; 0 leaves it out")
    options = parser.parse_args()
    for name in options.parts:
        if name not in PARTS:
            parser.error(f"there is no part '{name}'; choose from {', '.join(PARTS)}")
    if options.rounds < 1:
        parser.error("--rounds has to be 1 or more")
    return options


def _python(*arguments: str) -> tuple[bool, str]:
    """Runs Python, and returns whether it succeeded and its last line."""
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    return not done.returncode, last_line(done.stderr if done.returncode else done.stdout)


def _find_gpu() -> str:
    has_torch, line = _python("-c", _PROBE)
    if not has_torch:
        raise SystemExit(
            f"{sys.executable} cannot import torch: {line}\nSet PYTHON to one with torch and transformers."
        )
    gpu, _, version = line.partition("\t")
    if gpu:
        return f"{gpu}, torch {version}"
    is_ready, line = _python("-m", "benchmarks.gpu_parts", "ready")
    rest = f"The rest is in place: {line}" if is_ready else f"Nor is the rest in place: {line}\nRun scripts/gpu_bundle."
    raise SystemExit(f"gpu_check needs a CUDA GPU, and torch {version} sees none. Nothing was run.\n{rest}")


def main() -> None:
    options = _options()
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise each process would compile the bundle again.
    texts = []
    if options.bundle or DEFAULT_FOLDER.exists():
        site = unpacked(options.bundle or DEFAULT_FOLDER)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        texts = [f"--texts={site}"]
    title = _find_gpu()
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="optforge-gpu-check-"))).absolute()
    logs.mkdir(parents=True, exist_ok=True)
    table = Table(logs / "results.md", title)
    for name in options.parts:
        if name == "plan":
            seconds = options.plan_seconds
            if not seconds:
                continue
        else:
            seconds = min(_PART_SECONDS, options.seconds - (time.monotonic() - started))
        command = [sys.executable, "-u", "-m", "benchmarks.gpu_parts", name, f"--table={table.file}"]
        command += [f"--rounds={options.rounds}", *texts]
        run_part(name, command, seconds, table)
    bad = table.bad_rows()
    elapsed = time.monotonic() - started
    print(f"\n{len(bad)} of {len(table.rows)} rows are not good, after {elapsed:.0f} s. Logs: {logs}")
    print(*bad, sep="\n")
    raise SystemExit(bool(bad))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
