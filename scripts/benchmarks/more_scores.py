"""Scores the estimator on the runs of the folder more_runs."""

import gc
import itertools
import multiprocessing
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.published_runs import GPUS, Row, Run, error_row, read_runs, share_row
from optforge.errors import RecipeError
from optforge.runtime.devices import usable_cores
from optforge.runtime.quiet import no_logging

FILES = {"fms": "fms_acceleration", "titan": "torchtitan"} | {
    name: name for name in ("torchao", "torchtune", "nanotron")
}
_GIB = 2**30
_FEWEST_TO_RANK = 2


class Scored(NamedTuple):
    run: Run
    verdict: str
    ms: float = 0
    compute_ms: float = 0
    active: int = 0
    reserved: int = 0

    @property
    def fits(self) -> bool:
        return self.verdict != "does not fit"

    def error(self, of: str) -> tuple[float, str] | None:
        run = self.run
        real = {
            "ms": float(run["step_time_ms"] or 0),
            "active": float(run.get("peak_allocated_bytes") or 0) or _GIB * float(run.get("peak_memory_gib") or 0),
            "reserved": _GIB * float(run.get("peak_reserved_gib") or 0),
        }[of]
        shape = f"{run['micro_batch']} x {run['seq_len']} on {run['n_gpus']} {run['gpu'].split('-')[0]}"
        name = f"{run.get('model') or run['hidden']}, {shape}"
        return (getattr(self, of) / real - 1, name) if real and self.ms else None


def _score(runs: list[Run]) -> list[Scored]:
    from benchmarks.more_runs import step_of  # with the transformers of this process

    gc.set_threshold(1_000_000)
    found = []
    for run in runs:
        try:
            with no_logging():
                estimator, step = step_of(run)
        except RecipeError:
            if run["suite"] != "nanotron":
                raise
            found.append(Scored(run, "does not fit"))  # more stages than layers
            continue
        room = estimator.capacity_bytes(step.layout) - estimator.context_bytes(step.layout)
        if run["suite"] == "nanotron":  # of thousands, most are clear without the allocator
            least = step.least_bytes()
            peak = (
                least if least > room else estimator.excess_bytes(step, quick=True) + estimator.room_bytes(step.layout)
            )
            verdict = (
                "does not fit" if peak > room else "fits" if peak < 0.8 * room else estimator.of_step(step).verdict
            )
            is_timed = verdict == "fits" or run["status"] == "ok"
            found.append(Scored(run, verdict, estimator.time_of(step).total_ms if is_timed else 0))
            continue
        own = estimator.of_step(step)
        figures = own.step_time_ms, own.time_breakdown_ms["compute"], own.peak_active_bytes, own.peak_reserved_bytes
        found.append(Scored(run, own.verdict, *figures))
    return found


def score(folder: Path, suite: str, first_titan_runs: list[Run]) -> list[Scored]:
    from benchmarks.more_runs import why_left_out

    runs = [{"suite": suite, "status": "ok"} | run for run in read_runs(folder / f"{FILES[suite]}.csv")]
    if suite == "titan":  # those of runs.csv differ from this file's first in a few columns
        for run in first_titan_runs:
            own = {key: run[key] for key in ("n_gpus", "global_batch", "compile", "step_time_ms")}
            own["peak_reserved_gib"] = str(int(run["peak_reserved_bytes"]) / _GIB)
            runs.append(runs[0] | own | {"matmul_quant": "", "source": "runs.csv"})
    if left_out := Counter(filter(None, map(why_left_out, runs))):
        print(f"{suite}, left out: {', '.join(f'{count} ({why})' for why, count in left_out.items())}", flush=True)

    def alike(run: Run) -> list[str]:
        return [run.get(key, "") for key in ("hidden", "kv_heads", "experts", "tp", "method")]

    kept = sorted((run for run in runs if not why_left_out(run)), key=alike)
    groups = sorted((list(group) for _, group in itertools.groupby(kept, alike)), key=len, reverse=True)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(8, usable_cores()), context, torch.set_num_threads, (1,)) as pool:
        return [each for part in pool.map(_score, groups) for each in part]


def is_fitted_to(run: Run) -> bool:
    """The runs that the GPUs' `arithmetic_speed` comes from."""
    if run["gpu"].startswith("A100"):
        return run["suite"] in ("fms", "torchtune") and run["method"] == "full" and run["n_gpus"] == "1"
    if run["gpu"] == "MI300X":
        return not run["quant"]
    return run["source"] == "runs.csv" or (run["gpu"] == "RTX-4090" and run["method"] == "lora")


def best_speeds(scored: list[Scored]) -> Iterator[str]:
    by_gpu = defaultdict(list)
    for each in scored:
        if each.run["suite"] != "nanotron" and is_fitted_to(each.run) and each.error("ms"):
            by_gpu[GPUS[each.run["gpu"]]].append(each)
    for gpu, own in by_gpu.items():
        needed = statistics.median(e.compute_ms / (float(e.run["step_time_ms"]) - e.ms + e.compute_ms) for e in own)
        best, used = needed * gpu.arithmetic_speed, gpu.arithmetic_speed
        yield f"{own[0].run['gpu']}: {best:.2f} by {len(own)} run(s), and {used} is in use"


def rows_of(suite: str, scored: list[Scored]) -> Iterator[Row]:
    def rows(label: str, among: Callable[[Run], Any], **bounds: float | None) -> Iterator[Row]:
        names = {"ms": "step time", "active": "peak allocated", "reserved": "peak reserved"}
        for of, bound in bounds.items():
            errors = [error for each in scored if among(each.run) and (error := each.error(of))]
            yield error_row(f"{label}: {names[of]}", errors, bound)

    def is_flat(run: Run) -> bool:
        return run["tp"] == run["pp"] == run["cp"] == "1"

    if suite == "fms":
        yield from rows("fms, LoRA and QLoRA", lambda run: run["method"] != "full", active=3, ms=8)
        yield from rows("  on one GPU", lambda run: run["method"] != "full" and run["n_gpus"] == "1", active=None)
        yield from rows("fms, full", lambda run: run["method"] == "full", active=None, ms=None)
    if suite == "titan":
        yield from rows("titan, not fitted to", lambda run: not is_fitted_to(run), ms=10, reserved=10)
        yield from rows("  FSDP alone", lambda run: is_flat(run) and not is_fitted_to(run), ms=None, reserved=None)
        yield from rows("  other layouts", lambda run: not is_flat(run), ms=None, reserved=None)
        yield from rows("titan, the first four", is_fitted_to, ms=10, reserved=10)
    if suite == "torchao":
        for gpu in ("H100", "MI300X", "B200"):
            yield from rows(f"torchao, {gpu}", lambda run, gpu=gpu: run["gpu"] == gpu, ms=None, reserved=None)
    if suite == "torchtune":
        yield from rows("torchtune", bool, ms=None)
        yield from rows("torchtune", lambda run: run["optimizer_in_backward"] == "false", active=None)
    if suite in ("fms", "nanotron"):
        right = [each.fits == (each.run["status"] == "ok") for each in scored]
        wrong = sum(each.fits and each.run["status"] != "ok" for each in scored)
        yield share_row(
            f"{suite}: fits or not", right, 92 if suite == "nanotron" else None, f"{wrong} said to fit did not"
        )
    if suite == "nanotron":
        yield from rows("nanotron", bool, ms=None)
        yield _first_choices(scored)


def _first_choices(scored: list[Scored]) -> Row:
    """As in a plan, a tight one is not chosen. One that ran out of memory has no speed."""
    groups, behind = defaultdict(list), []
    for each in scored:
        groups[each.run["hidden"], each.run["kv_heads"], each.run["n_gpus"]].append(each)
    for own in groups.values():
        real = [float(each.run["tokens_per_s_per_gpu"] or 0) for each in own]
        if sum(map(bool, real)) >= _FEWEST_TO_RANK:
            ours = [e.verdict == "fits" and int(e.run["global_batch"]) * int(e.run["seq_len"]) / e.ms for e in own]
            behind.append(1 - real[ours.index(max(ours))] / max(real))
    median, label = statistics.median(behind), "nanotron: first choice behind the best, median"
    return (
        label,
        str(len(behind)),
        f"{median:.2%}",
        "10%",
        "met" if median <= 0.1 else "MISSED",
        f"{behind.count(1)} did not fit",
    )
