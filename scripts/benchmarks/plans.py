"""Compares the pick of task=plan with an exhaustive measured sweep, with and without a memory limit."""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from omegaconf import OmegaConf

import optforge
from benchmarks.jobs import cold_caches, run_job
from benchmarks.race import Target, markdown
from optforge.analysis.estimate.estimator import Estimator
from optforge.analysis.estimate.tracing import Workload
from optforge.analysis.measure import Measurement, measure
from optforge.recipe.job import parse_job
from optforge.recipe.loading import compose_config
from optforge.recipe.recipe import overrides_of
from optforge.runtime.clock import time_ms
from optforge.runtime.devices import pick_device
from optforge.runtime.launcher import launch
from optforge.tasks.workload import workload_of

Overrides = tuple[str, ...]
STEPS = 100_000  # so that the speed of a step is all that counts
_LLAMA = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "vocab_size": 4096}
MODELS = {
    "tiny_gpt": ["model=tiny_gpt", "batch_size=32"],
    "encoder": ["model=encoder", "batch_size=32"],
    "llama": ["model=llama32_1b", "batch_size=16", *(f"+model.config.{key}={value}" for key, value in _LLAMA.items())],
}
_FINALISTS, _FINAL_MS = 3, 4000


def _recipes(batch_size: int, on_gpu: bool) -> list[Overrides]:
    options = {"precision": ("fp32", "bf16"), "compile_mode": ("none", "default")}
    options |= {"cuda_graphs": ("none", "step")} if on_gpu else {}
    options |= {"checkpointing": ("none", "selective", "full")[:: 1 + on_gpu]}
    options |= {"micro_batch": ("null", batch_size // 4) if on_gpu else ("null", batch_size // 2, batch_size // 4)}
    lists = itertools.product(*([f"{key}={value}" for value in values] for key, values in options.items()))
    return [tuple(overrides_of(optforge.load_recipe(*each))) for each in lists]


def _final(workload: Workload, recipes: Sequence[Overrides]) -> list[float]:
    """Relative times, step by step in turn in one process: the best of many noisy times flatters its recipe."""
    device, batch = pick_device(None), workload.take(workload.batch_size)
    with ExitStack() as stack:
        runs = []
        for overrides in recipes:
            recipe = optforge.load_recipe(*overrides)
            run = optforge.apply_recipe(workload.make_model(), workload.optimizer, recipe, **workload.options)
            runs.append(stack.enter_context(run))
            ms = time_ms(lambda run=run: run.step(*batch), device, 5)[-1]
        rounds = [
            [time_ms(lambda run=run: run.step(*batch), device, 2)[1] for run in runs]
            for _ in range(min(100, max(9, math.ceil(_FINAL_MS / 2 / ms))))
        ]
    return [statistics.median(times[index] / times[0] for times in rounds) for index in range(len(runs))]


def check_model(name: str) -> list[Target]:
    arguments, device = [*MODELS[name], f"steps={STEPS}"], pick_device(None)
    config: Any = OmegaConf.to_container(compose_config("config", arguments), resolve=True)
    workload, on_gpu = workload_of(parse_job(config))[0], device.type == "cuda"

    def run(overrides: Overrides) -> Measurement:
        found = measure(workload, optforge.load_recipe(*overrides), 1, device)
        if found.status != "ok":
            raise SystemExit(f"{name}, {' '.join(overrides)}: {found.reason}")
        return found

    targets, rows = [], [(name, "pick", "step time over the best's")]
    with cold_caches():
        started = time.monotonic()
        swept = {overrides: run(overrides) for overrides in _recipes(workload.batch_size, on_gpu)}
        sweep_s, count = time.monotonic() - started, len(swept)
        estimator = Estimator(workload, "local", "roofline")
        context = estimator.estimate(optforge.Recipe(), 1).context_bytes
        for limit in (None, context + 0.6 * swept["precision=fp32",].peak_reserved_bytes):
            label = f"{name}, {'no limit' if limit is None else f'{limit / 2**20:.0f} MiB'}"
            with cold_caches():
                started = time.monotonic()
                results = run_job(
                    "task=plan",
                    "plan.measure=3",
                    f"plan.memory_limit_gb={limit / 2**30 if limit else 'null'}",
                    *arguments,
                )
                plan_s = time.monotonic() - started
            if results["status"] != "ok":
                raise SystemExit(f"{label}: {results['reason']}")
            listed = results["plan"]["candidates"]
            predicted = min(listed, key=lambda each: each["step_time_ms"] + 1e3 * each["compile_s"] / STEPS)
            picks = [tuple(each["overrides"]) for each in (listed[0], predicted)]
            within = [o for o in list(swept)[:count] if not limit or context + swept[o].peak_reserved_bytes <= limit]
            finalists = list(dict.fromkeys([*sorted(within, key=lambda o: swept[o].step_time_ms)[:_FINALISTS], *picks]))
            times = dict(zip(finalists, launch(1, _final, workload, finalists)[0], strict=True))
            best = min(finalists[:_FINALISTS], key=times.__getitem__)
            for what, pick, bound in zip(("plan.measure=3", "unmeasured"), picks, (5, 15), strict=True):
                targets.append(
                    Target(f"{label}: {what} behind the best, %", 100 * (1 - times[best] / times[pick]), bound, True)
                )
                rows.append((f"{label}: {what}", " ".join(pick), f"{times[pick] / times[best]:.3f}"))
            rows.append((f"{label}: the sweep's best", " ".join(best), ""))
            targets.append(
                Target(
                    f"{label}: {plan_s:.0f} s over {sweep_s:.0f} s for {count} recipes", plan_s / sweep_s, 0.25, True
                )
            )
            if limit:
                estimator.limit_gb = limit / 2**30
                said = [
                    tuple(each["overrides"])
                    for each in listed + results["plan"]["others"]
                    if each in listed or "measured" in each
                ]
                said += [o for o in swept if estimator.estimate(optforge.load_recipe(*o), 1).verdict == "fits"]
                peaks = [context + (swept.get(o) or run(o)).peak_reserved_bytes for o in set(said)]
                targets.append(
                    Target(
                        f"{label}: highest peak of {len(peaks)} said to fit, over the limit",
                        max(peaks) / limit,
                        1,
                        True,
                    )
                )
    print(markdown(rows), flush=True)
    return targets


def main() -> None:
    parser = argparse.ArgumentParser("check_plans", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}; by default all")
    names = parser.parse_args().models
    if not set(names) <= set(MODELS):
        parser.error(f"choose from {', '.join(MODELS)}")
    rows = []
    for name in names:
        rows += [target.row() for target in check_model(name)]
    print(markdown([("target", "measured", "must be", "result"), *rows]))
    raise SystemExit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
