"""scripts/measure_published: the peak memory of fine-tuning three published models, with its estimate and its plan.

Each model trains for three steps on the simulated GPU, whose allocator is torch's own. The figures do not come from a
real GPU. `task=estimate` and `task=plan` then run on the same command line. scripts/gpu_check has the same rows for a
real GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.jobs import run_job
from benchmarks.published_models import MODELS, write_job
from benchmarks.race import Target, markdown

GIB = 2**30
_GPUS_WITH_BF16 = ("h100", "a100", "rtx4090")
_MOST_ERROR_PERCENT = 3
# The plan is held to the recipe that was measured, and searches the rest.
_AS_MEASURED = ("compile_mode=none", "cuda_graphs=none")

_ON_SIMULATED_GPU = """
import json, sys
import tests.simulated_gpu
tests.simulated_gpu.install(sys.argv[2])
from benchmarks.published_step import measure_peaks
from tests.kernel_checks import values_only_for_kernel_checks
with values_only_for_kernel_checks():
    print(json.dumps(measure_peaks(json.loads(sys.argv[1]))))
"""
_ON_REAL_GPU = """
import json, sys
from benchmarks.published_step import measure_peaks
print(json.dumps(measure_peaks(json.loads(sys.argv[1]))))
"""


def measure_in_own_process(overrides: list[str], simulated_gpu: str | None) -> dict[str, int]:
    """Returns the peaks of a job on that simulated GPU, or with None on this machine's real one."""
    code = _ON_SIMULATED_GPU if simulated_gpu else _ON_REAL_GPU
    command = [sys.executable, "-c", code, json.dumps(overrides), simulated_gpu or ""]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def _results_of(*overrides: str) -> dict[str, Any]:
    results = run_job(*overrides)
    if results["status"] != "ok":
        raise SystemExit(f"{' '.join(overrides)} ended as {results['status']}: {results['reason']}")
    return results


def rows(names: Iterable[str], simulated_gpu: str | None) -> Iterator[Target]:
    """Yields the peak of each of these `MODELS`, and how far its estimate and its plan are from that."""
    hardware = f"hardware={simulated_gpu or 'local'}"
    for name in names:
        title = MODELS[name].title
        with tempfile.TemporaryDirectory() as folder:
            overrides = write_job(name, Path(folder))
            peak = measure_in_own_process(overrides, simulated_gpu)["peak_reserved_bytes"]
            yield Target(f"{title}: peak reserved GiB", peak / GIB, MODELS[name].most_gib, at_most=True)

            estimate = _results_of(*overrides, "task=estimate", hardware, "ranks=1")["estimate"]
            yield _error_row(f"{title}: estimated", estimate["peak_reserved_bytes"], peak)
            plan = _results_of(*overrides, *_AS_MEASURED, "task=plan", hardware, "ranks=1")["plan"]
            yield _error_row(f"{title}: planned", plan["candidates"][0]["peak_reserved_bytes"], peak)


def _error_row(what: str, predicted: int, measured: int) -> Target:
    percent = 100 * abs(predicted / measured - 1)
    return Target(f"{what} as {predicted / GIB:.2f} GiB, error in %", percent, _MOST_ERROR_PERCENT, at_most=True)


def gpu_published(rounds: int) -> Iterator[Target]:
    return rows(MODELS, simulated_gpu=None)


def main() -> None:
    parser = argparse.ArgumentParser("measure_published", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=f"some of {', '.join(MODELS)}; all by default")
    parser.add_argument("--gpu", choices=_GPUS_WITH_BF16, default="h100", help="the simulated GPU (default: h100)")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name not in MODELS:
            parser.error(f"There is no model {name}. Choose from: {', '.join(MODELS)}.")

    # The simulated H100 takes flash attention where a real one prefers cuDNN's, and the estimates have to follow it.
    os.environ["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    found = []
    for target in rows(arguments.models or MODELS, arguments.gpu):
        print(*target.row(), sep="  ", file=sys.stderr, flush=True)
        found.append(target.row())
    print(markdown([("target", "measured", "bound", ""), *found]))


if __name__ == "__main__":
    main()
