"""Prints the estimator's errors against published training runs, and against real runs on this CPU."""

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
from typing import Any

import torch

from benchmarks import more_scores
from benchmarks.jobs import cold_caches, run_job
from benchmarks.published_runs import GPUS, Row, Run, error_row, read_runs, rebuilt, share_row, step_of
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

Slowdowns = tuple[float, float]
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
    """Neighbours that differ only in their GPUs share a trace."""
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


def fit(parts: Sequence[tuple[float, ...]]) -> Slowdowns:
    """Each run is its real time, and its times with no slowdown, with the first doubled, and with the second."""
    real, plain, first, second = torch.tensor(parts).T
    pairs = torch.cartesian_prod(*[torch.arange(80, 200) / 100] * 2)
    predicted = plain + (pairs[:, :1] - 1) * (first - plain) + (pairs[:, 1:] - 1) * (second - plain)
    best = pairs[(predicted / real).log().abs().mean(1).argmin()].tolist()
    return round(best[0], 2), round(best[1], 2)


def _error(value: float, run: Run, key: str = "step_time_ms") -> tuple[float, str]:
    shape = f"{run['micro_batch']} x {run['seq_len'] or run['image_size']}"
    where = f" on {run['n_gpus']} {run['gpu'][:4]}" * (run["n_gpus"] != "1")
    return value / float(run[key]) - 1, f"{run['model']}, {shape}, {run['precision']}{where}"


def on_one_gpu(runs: list[Run]) -> tuple[list[Row], Slowdowns]:
    """Each model is scored with slowdowns fitted to the others. The host's time is from a run of one of the models, so
    that model gets none."""
    with_host_run = {run["model"] for run in runs if run["suite"] == "mre_smoke"}
    steps = list(_steps([run for run in runs if run["suite"] == "mre"]))
    probes = ((1.0, 1.0), (2.0, 1.0), (1.0, 2.0))
    parts = [(float(run["step_time_ms"]), *(_time(step, _curves(p), False) for p in probes)) for run, _, step in steps]
    errors = defaultdict(list)
    for run, estimator, step in steps:
        others = fit([part for part, other in zip(parts, steps, strict=True) if other[0]["model"] != run["model"]])
        found, with_host = estimator.of_step(step), run["model"] not in with_host_run
        errors["peak active", 0.5].append(_error(found.peak_active_bytes, run, "peak_active_bytes"))
        errors["peak reserved", 4].append(_error(found.peak_reserved_bytes, run, "peak_reserved_bytes"))
        errors["step time, learned", 6].append(_error(_time(step, _curves(others), with_host), run))
        errors["  with the shipped slowdowns", None].append(_error(_time(step, _curves(SLOWDOWNS), with_host), run))
        errors["step time, roofline", 22].append(_error(_time(step, roofline_curve, with_host), run))
    return [error_row(f"mre: {figure}", each, bound) for (figure, bound), each in errors.items()], fit(parts)


def _sharded(runs: list[Run]) -> list[tuple[str, Any, Any]]:
    found = []
    for run, estimator, step in _steps(runs):
        errors = (_error(_time(step, _curves(SLOWDOWNS, triton)), run) for triton in (True, False))
        found.append((estimator.of_step(step).verdict, *errors))
    return found


def on_many_gpus(runs: list[Run]) -> list[Row]:
    own = sorted((run for run in runs if run["suite"] == "foundry"), key=_trace_key)
    groups = [list(group) for _, group in itertools.groupby(own, _trace_key)]
    with ProcessPoolExecutor(min(8, usable_cores()), _SPAWN, torch.set_num_threads, (1,)) as pool:
        verdicts, triton, flash = zip(*(row for part in pool.map(_sharded, groups) for row in part), strict=True)
    fits = [verdict != "does not fit" for verdict in verdicts]
    return [
        error_row("foundry: step time", list(triton), 10),
        error_row("  with torch's attention kernel in place of theirs", list(flash)),
        share_row("foundry: judged to fit", fits, 90, f"{verdicts.count('tight')} are tight"),
    ]


def _prefer(folder: str) -> None:
    sys.path.insert(0, folder)


def on_this_cpu() -> list[Row]:
    peaks, times = defaultdict(list), []
    for model, (name, recipe) in itertools.product(_CPU_MODELS, _CPU_RECIPES.items()):
        arguments = f"task=estimate device=cpu estimate.mode=measured estimate.check=true {model} {recipe}".split()
        with cold_caches():
            results = run_job(*arguments)
        if results["status"] != "ok":
            raise SystemExit(f"{model} {recipe}: {results['reason']}")
        found, real, label = results["estimate"], results["estimate"]["measured"], f"{model.split()[0][6:]}, {name}"
        peaks[name].append((found["peak_active_bytes"] / real["peak_active_bytes"] - 1, label))
        print(f"{label}: {found['step_time_ms']:.0f} ms estimated, {real['step_time_ms']:.0f} ms measured", flush=True)
        times.append((found["step_time_ms"] / real["step_time_ms"] - 1, label))
    rows = [error_row(f"this CPU: tensor peak, {name}", errors, 3) for name, errors in peaks.items()]
    return [*rows, error_row("this CPU: step time, measured", times, 15)]


def main() -> None:
    parser = argparse.ArgumentParser("validate_estimates", description=__doc__)
    parser.add_argument("runs", type=Path, help="the CSV of published runs, with the folder more_runs beside it")
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"of {', '.join(SUITES)}; by default all")
    options = parser.parse_args()
    if not options.runs.is_file() or not set(options.suites) <= set(SUITES):
        parser.error(f"give the CSV of the runs, and then any of {', '.join(SUITES)}")
    runs, rows, scored = read_runs(options.runs), [], []
    if "mre" in options.suites:
        with ProcessPoolExecutor(1, _SPAWN, _prefer, (os.environ["MRE_VERSIONS"],)) as pool:
            rows, slowdowns = pool.submit(on_one_gpu, runs).result()
        print(f"Slowdowns fitted to all mre runs: {slowdowns}. Shipped: {SLOWDOWNS}.", flush=True)
    rows += on_many_gpus(runs) if "foundry" in options.suites else []
    for suite in (suite for suite in more_scores.FILES if suite in options.suites):
        own = more_scores.score(options.runs.parent / "more_runs", suite, [r for r in runs if r["suite"] == "titan"])
        rows, scored = [*rows, *more_scores.rows_of(suite, own)], scored + own
    for line in more_scores.best_speeds(scored):
        print(f"arithmetic_speed of {line}")
    rows += on_this_cpu() if "cpu" in options.suites else []
    print(markdown([("figure", "runs", "mean error", "must be", "result", "worst"), *rows]))
    raise SystemExit(any(row[4] == "MISSED" for row in rows))


if __name__ == "__main__":
    main()
