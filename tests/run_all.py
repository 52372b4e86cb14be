"""What scripts/test runs: pytest for the CPU tests, and once more for each simulated GPU. Arguments go to every run.

The first run collects everything, and lists the files that have CUDA tests for each GPU. A GPU for which the arguments
select no test is not started.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest import ExitCode

from tests.simulated_gpu import GPUS, CannotSimulateError, stub
from tests.simulated_gpu.pytest_plugin import DEFAULT_GPU

WORKERS = 2
IN_PARALLEL = ["-n", str(WORKERS), "--dist", "loadfile"]


def run_pytest(title: str, arguments: list[str]) -> int:
    print(f"\n#### {title}", flush=True)
    return subprocess.run([sys.executable, "-m", "pytest", *arguments]).returncode


def run_pytest_beside_others(title: str, arguments: list[str]) -> int:
    """Its output is held back until it ends."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], env=environment, capture_output=True, text=True)
    print(f"\n#### {title}\n{done.stdout}{done.stderr}", end="", flush=True)
    return done.returncode


def run_on_simulated_gpus(gpus: list[str], arguments: list[str]) -> dict[str, int]:
    """The default GPU has most of the tests, and gets all workers. The others have few, and get one each."""
    try:
        stub.check_requirements()
        stub.build()
    except CannotSimulateError as error:
        print(f'\n#### The CUDA tests were NOT RUN.\n{error}\nTo leave them out on purpose, pass -m "not cuda".')
        return {"the simulated GPUs": ExitCode.USAGE_ERROR}

    codes = {}
    pending = {}
    with ThreadPoolExecutor(WORKERS) as pool:
        for gpu in sorted(gpus, key=lambda name: name != DEFAULT_GPU):
            title = f"the simulated {gpu}"
            own_arguments = [f"--simulated-gpu={gpu}", "-rfEsx", *arguments]  # the summary says why a test was skipped
            if gpu == DEFAULT_GPU:
                codes[title] = run_pytest(title, [*IN_PARALLEL, *own_arguments])
            else:
                pending[title] = pool.submit(run_pytest_beside_others, title, own_arguments)
    return codes | {title: run.result() for title, run in pending.items()}


def main(arguments: list[str]) -> int:
    if any(argument.startswith("--simulated-gpu") for argument in arguments):
        return run_pytest("the simulated GPU that was asked for", [*IN_PARALLEL, *arguments])

    with tempfile.TemporaryDirectory(prefix="optforge-cuda-lists-") as lists:
        arguments = [f"--cuda-lists={lists}", *arguments]
        codes = {"the CPU": run_pytest("the CPU", [*IN_PARALLEL, *arguments])}
        if codes["the CPU"] not in (ExitCode.OK, ExitCode.TESTS_FAILED, ExitCode.NO_TESTS_COLLECTED):
            return codes["the CPU"]  # it was interrupted, or the arguments are wrong
        gpus = [gpu for gpu in GPUS if (Path(lists) / gpu).exists()]
        if not gpus:
            return codes["the CPU"]
        if codes["the CPU"] == ExitCode.NO_TESTS_COLLECTED:
            del codes["the CPU"]  # only CUDA tests were asked for
        codes |= run_on_simulated_gpus(gpus, arguments)

    print()
    for place, code in codes.items():
        print(f"#### {'FAILED' if code else 'Passed'} on {place}")
    return ExitCode.TESTS_FAILED if any(codes.values()) else ExitCode.OK


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(ExitCode.INTERRUPTED)
