"""scripts/validate_estimates: the estimator's errors against published training runs, and against real runs here.

Each published run is rebuilt as a workload and a recipe (published_runs.py, more_runs.py), estimated for its GPUs, and
compared with the step time and the peak memory that its authors report. The suite `mre` has runs on one GPU, `foundry`
has sharded runs, and those of more_scores.py come from five more sources. `cpu` runs each estimated step on this
machine.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import more_scores
from benchmarks.jobs import cold_caches, run_job
from benchmarks.published_runs import GPUS, Row, Run, RunError, error_row, read_runs, rebuilt, share_row, step_of
from benchmarks.race import markdown
from optforge.estimate.estimator import Estimator
from optforge.estimate.simulated_step import SimulatedStep
from optforge.recipe.hardware import Hardware
from optforge.runtime.devices import usable_cores
from optforge.runtime.quiet import no_logging
from optforge.tracing.cost_model import Cost, CostModel
from optforge.tracing.curves import SLOWDOWNS, Curve, learned_curve, roofline_curve
from optforge.tracing.operator_costs import work_of
from optforge.tracing.operators import Op

Slowdowns = tuple[float, float]  # These are the two factors of `curves.SLOWDOWNS`.
SUITES = ("mre", "foundry", *more_scores.FILES, "cpu")
# The foundry runs use Triton's attention, of which there are no timings. How much slower it is, is an assumption.
_TRITON = {"attention_flash": 1.4, "attention_flash_backward": 2.0}
_SPAWN = multiprocessing.get_context("spawn")
_CPU_MODELS = ("model=tiny_gpt", "model=encoder", "model=gpt2 batch_size=4")
_CPU_RECIPES = {"single": "", "FSDP2": "sharding=full", "pipeline": "pipeline=1f1b"}


class _PublishedCostModel(CostModel):
    """The published runs kept torch's default, under which cuDNN computes fp32 convolutions in TF32."""

    def of_operator(self, op: Op) -> Cost:
        return self.of_work(work_of(op, op.base.startswith("convolution")))


def _time(step: SimulatedStep, curve_of: Any, with_host: bool = True) -> float:
    cost_model = _PublishedCostModel(step.simulation.cost_model.hardware, curve_of, False)
    cost_model.host_ms *= with_host
    return replace(step, simulation=replace(step.simulation, cost_model=cost_model)).time().total_ms


def _curves(slowdowns: Slowdowns, triton: bool = False) -> Any:
    def curve_of(kind: str, hardware: Hardware) -> Curve:
        return learned_curve(kind, hardware, slowdowns).slowed(_TRITON.get(kind, 1) if triton else 1)

    return functools.cache(curve_of)


def _steps(runs: Sequence[Run]) -> Iterable[tuple[Run, Estimator, SimulatedStep]]:
    """Yields each run with its estimator and its simulated step. Neighbours that are alike share a trace."""
    for _, alike in itertools.groupby(runs, _trace_key):
        first = None
        for run in alike:
            workload, recipe = rebuilt(run)
            first = first or workload
            estimator = Estimator(replace(first, batch_size=workload.batch_size), GPUS[run["gpu"]], "learned")
            with no_logging():
                step = step_of(run, estimator, recipe)
            yield run, estimator, step


def _trace_key(run: Run) -> tuple[str, ...]:
    return tuple(run[key] for key in ("model", "seq_len", "micro_batch", "precision", "ac", "compile"))


class _Probed(NamedTuple):
    """A run's real step time, and its estimates with no slowdown, with the first one doubled, and with the second."""

    real_ms: float
    plain_ms: float
    first_doubled_ms: float
    second_doubled_ms: float


def _probed(run: Run, step: SimulatedStep) -> _Probed:
    probes = ((1.0, 1.0), (2.0, 1.0), (1.0, 2.0))
    return _Probed(float(run["step_time_ms"]), *(_time(step, _curves(probe), with_host=False) for probe in probes))


def fit(runs: Sequence[_Probed]) -> Slowdowns:
    """Returns the slowdowns, on a grid from 0.8 to 2, with the least mean error in the logarithm of the time.

    A step's time is taken to be linear in each slowdown, so three estimates of each run stand for the full grid.
    """
    real, plain, first, second = torch.tensor(runs).T
    grid = torch.arange(80, 200) / 100
    pairs = torch.cartesian_prod(grid, grid)
    predicted = plain + (pairs[:, :1] - 1) * (first - plain) + (pairs[:, 1:] - 1) * (second - plain)
    errors = (predicted / real).log().abs().mean(1)
    best_first, best_second = pairs[errors.argmin()].tolist()
    return round(best_first, 2), round(best_second, 2)


def _error(value: float, run: Run, key: str = "step_time_ms") -> RunError:
    name = f"{run['model']}, {run['micro_batch']} x {run['seq_len'] or run['image_size']}, {run['precision']}"
    if run["n_gpus"] != "1":
        name += f" on {run['n_gpus']} {run['gpu'][:4]}"
    return RunError(value / float(run[key]) - 1, name)


def on_one_gpu(runs: list[Run]) -> tuple[list[Row], Slowdowns]:
    """Scores the suite `mre`, and returns its rows and the slowdowns that fit all of its runs.

    Each model is scored with slowdowns that are fitted to the other models. The host's time comes from a run of one of
    the models, so that model is scored without it.
    """
    with_host_run = {run["model"] for run in runs if run["suite"] == "mre_smoke"}
    steps = list(_steps([run for run in runs if run["suite"] == "mre"]))
    probed = [(run["model"], _probed(run, step)) for run, _, step in steps]
    errors = defaultdict(list)
    for run, estimator, step in steps:
        held_out = fit([times for model, times in probed if model != run["model"]])
        found = estimator.of_step(step)
        with_host = run["model"] not in with_host_run
        # Each key is a figure and the bound on its mean error, in percent.
        errors["peak active", 0.5].append(_error(found.peak_active_bytes, run, "peak_active_bytes"))
        errors["peak reserved", 4].append(_error(found.peak_reserved_bytes, run, "peak_reserved_bytes"))
        errors["step time, learned", 6].append(_error(_time(step, _curves(held_out), with_host), run))
        errors["  with the shipped slowdowns", None].append(_error(_time(step, _curves(SLOWDOWNS), with_host), run))
        errors["step time, roofline", 22].append(_error(_time(step, roofline_curve, with_host), run))
    rows = [error_row(f"mre: {figure}", each, bound) for (figure, bound), each in errors.items()]
    return rows, fit([times for _, times in probed])


class _Sharded(NamedTuple):
    verdict: str
    with_triton: RunError
    with_flash: RunError


def _sharded(runs: list[Run]) -> list[_Sharded]:
    found = []
    for run, estimator, step in _steps(runs):
        verdict = estimator.of_step(step).verdict
        with_triton = _error(_time(step, _curves(SLOWDOWNS, triton=True)), run)
        with_flash = _error(_time(step, _curves(SLOWDOWNS, triton=False)), run)
        found.append(_Sharded(verdict, with_triton, with_flash))
    return found


def on_many_gpus(runs: list[Run]) -> list[Row]:
    """Scores the suite `foundry`, in several processes. All of its runs did fit in memory."""
    own = sorted((run for run in runs if run["suite"] == "foundry"), key=_trace_key)
    groups = [list(group) for _, group in itertools.groupby(own, _trace_key)]
    with ProcessPoolExecutor(min(8, usable_cores()), _SPAWN, torch.set_num_threads, (1,)) as pool:
        scored = list(itertools.chain.from_iterable(pool.map(_sharded, groups)))
    verdicts = [each.verdict for each in scored]
    fits = [verdict != "does not fit" for verdict in verdicts]
    return [
        error_row("foundry: step time", [each.with_triton for each in scored], 10),
        error_row("  with torch's attention kernel in place of theirs", [each.with_flash for each in scored]),
        share_row("foundry: judged to fit", fits, 90, f"{verdicts.count('tight')} are tight"),
    ]


def _prefer(folder: str) -> None:
    """Makes a worker import the runs' own versions of transformers and timm, which are in `folder`."""
    sys.path.insert(0, folder)


def on_this_cpu() -> list[Row]:
    """Estimates small jobs for this CPU, runs them, and scores their peak and their step time."""
    peaks = defaultdict(list)
    times = []
    for model, (name, recipe) in itertools.product(_CPU_MODELS, _CPU_RECIPES.items()):
        arguments = f"task=estimate device=cpu estimate.mode=measured estimate.check=true {model} {recipe}".split()
        with cold_caches():
            results = run_job(*arguments)
        if results["status"] != "ok":
            raise SystemExit(f"{model} {recipe}: {results['reason']}")
        found = results["estimate"]
        real = found["measured"]
        label = f"{model.split()[0].removeprefix('model=')}, {name}"
        peaks[name].append(RunError(found["peak_active_bytes"] / real["peak_active_bytes"] - 1, label))
        print(f"{label}: {found['step_time_ms']:.0f} ms estimated, {real['step_time_ms']:.0f} ms measured", flush=True)
        times.append(RunError(found["step_time_ms"] / real["step_time_ms"] - 1, label))
    rows = [error_row(f"this CPU: tensor peak, {name}", errors, 3) for name, errors in peaks.items()]
    return [*rows, error_row("this CPU: step time, measured", times, 15)]


def main() -> None:
    parser = argparse.ArgumentParser("validate_estimates", description=__doc__)
    parser.add_argument("runs", type=Path, help="the CSV of published runs, with the folder more_runs beside it")
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"of {', '.join(SUITES)}; by default all")
    options = parser.parse_args()
    if not options.runs.is_file() or not set(options.suites) <= set(SUITES):
        parser.error(f"give the CSV of the runs, and then any of {', '.join(SUITES)}")
    runs = read_runs(options.runs)
    rows = []
    scored = []
    if "mre" in options.suites:
        with ProcessPoolExecutor(1, _SPAWN, _prefer, (os.environ["MRE_VERSIONS"],)) as pool:
            rows, slowdowns = pool.submit(on_one_gpu, runs).result()
        print(f"Slowdowns fitted to all mre runs: {slowdowns}. Shipped: {SLOWDOWNS}.", flush=True)
    if "foundry" in options.suites:
        rows += on_many_gpus(runs)
    titan_runs = [run for run in runs if run["suite"] == "titan"]
    for suite in more_scores.FILES:
        if suite in options.suites:
            own = more_scores.score(options.runs.parent / "more_runs", suite, titan_runs)
            rows += more_scores.rows_of(suite, own)
            scored += own
    for line in more_scores.best_speeds(scored):
        print(f"arithmetic_speed of {line}")
    if "cpu" in options.suites:
        rows += on_this_cpu()
    print(markdown([("figure", "runs", "mean error", "must be", "result", "worst"), *rows]))
    raise SystemExit(any(row.result == "MISSED" for row in rows))


if __name__ == "__main__":
    main()
