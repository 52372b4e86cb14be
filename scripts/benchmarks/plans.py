"""Compares the pick of task=plan with an exhaustive measured sweep, with and without a memory limit."""

import argparse
import functools
import itertools
import time
from typing import Any

from omegaconf import OmegaConf

import optforge
from benchmarks.jobs import cold_caches, run_job
from benchmarks.race import Target, markdown
from optforge.estimate.estimator import Estimator
from optforge.jobs.job_workload import workload_of
from optforge.plan.measure import Measurement, measure, time_in_turn
from optforge.recipe.job import parse_job
from optforge.recipe.loading import compose_config
from optforge.recipe.recipe import overrides_of
from optforge.runtime.devices import pick_device

Overrides = tuple[str, ...]
STEPS = 100_000  # so that the speed of a step is all that counts
_LLAMA = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "vocab_size": 4096}
MODELS = {
    "tiny_gpt": ["model=tiny_gpt", "batch_size=32"],
    "encoder": ["model=encoder", "batch_size=32"],
    "llama": ["model=llama32_1b", "batch_size=16", *(f"+model.config.{key}={value}" for key, value in _LLAMA.items())],
}
_FINALISTS = 6
_TIMED = {  # and the seconds that each may take
    "model=llama31_8b batch_size=64 seq_len=4096 hardware=h100 ranks=8": 10,
    "model=llama31_70b batch_size=256 seq_len=8192 hardware=h100 ranks=64": 20,
    "model=llama32_1b batch_size=64 seq_len=2048 plan.hardware=all": 30,
}


def _recipes(batch_size: int, on_gpu: bool) -> list[Overrides]:
    options = {"precision": ("fp32", "bf16"), "compile_mode": ("none", "default")}
    options |= {"cuda_graphs": ("none", "step")} if on_gpu else {}
    options |= {"checkpointing": ("none", "selective", "full")[:: 1 + on_gpu]}
    options |= {"micro_batch": ("null", batch_size // 4) if on_gpu else ("null", batch_size // 2, batch_size // 4)}
    lists = itertools.product(*([f"{key}={value}" for value in values] for key, values in options.items()))
    return [tuple(overrides_of(optforge.load_recipe(*each))) for each in lists]


def _plan(arguments: list[str], limit: float | None) -> tuple[dict[str, Any], float]:
    """And the seconds that it took."""
    with cold_caches():
        started, limit_gb = time.monotonic(), limit / 2**30 if limit else "null"
        results = run_job("task=plan", "plan.measure=3", f"plan.memory_limit_gb={limit_gb}", *arguments)
        if results["status"] != "ok":
            raise SystemExit(f"{' '.join(arguments)}: {results['reason']}")
        return results["plan"], time.monotonic() - started


def _picks(plan: dict[str, Any]) -> list[Overrides]:
    """With measurement, and without."""
    predicted = min(plan["candidates"], key=lambda each: each["step_time_ms"] + 1e3 * each["compile_s"] / STEPS)
    return [tuple(each["overrides"]) for each in (plan["candidates"][0], predicted)]


def check_model(name: str) -> list[Target]:
    arguments, device = [*MODELS[name], f"steps={STEPS}"], pick_device(None)
    config: Any = OmegaConf.to_container(compose_config("config", arguments), resolve=True)
    workload = workload_of(parse_job(config))[0]

    @functools.cache
    def run(overrides: Overrides) -> Measurement:
        found = measure(workload, optforge.load_recipe(*overrides), 1, device)
        if found.status != "ok":
            raise SystemExit(f"{name}, {' '.join(overrides)}: {found.reason}")
        return found

    with cold_caches():
        started = time.monotonic()
        swept = sorted(_recipes(workload.batch_size, device.type == "cuda"), key=lambda each: run(each).step_time_ms)
        sweep_s, estimator = time.monotonic() - started, Estimator(workload, "local", "roofline")
        context = estimator.estimate(optforge.Recipe(), 1).context_bytes
        limit = context + 0.6 * run(("precision=fp32",)).peak_reserved_bytes
        within = {None: swept, limit: [each for each in swept if context + run(each).peak_reserved_bytes <= limit]}
        plans = {key: _plan(arguments, key) for key in within}
        finalists = list(dict.fromkeys(o for key in within for o in within[key][:_FINALISTS] + _picks(plans[key][0])))
        times = dict(
            zip(
                finalists,
                time_in_turn(workload, [optforge.load_recipe(*each) for each in finalists], device),
                strict=True,
            )
        )

        estimator.limit_gb, listed = limit / 2**30, plans[limit][0]
        said = {each for each in swept if estimator.estimate(optforge.load_recipe(*each), 1).verdict == "fits"}
        said |= {tuple(e["overrides"]) for e in listed["candidates"] + listed["others"] if e["verdict"] == "fits"}
        highest = context + max(run(each).peak_reserved_bytes for each in said)

    targets, rows = [], [(name, "recipe")]
    for key, (plan, plan_s) in plans.items():
        label = f"{name}, {'no limit' if key is None else f'{key / 2**20:.0f} MiB'}"
        best = min((each for each in within[key] if each in times), key=times.__getitem__)
        rows.append((f"{label}: the sweep's best", " ".join(best)))
        for what, pick, bound in zip(("plan.measure=3", "unmeasured"), _picks(plan), (3, 15), strict=True):
            behind = 100 * (1 - times[best] / times[pick])
            targets.append(Target(f"{label}: {what} behind the best, %", behind, bound, True))
            rows.append((f"{label}: {what}", " ".join(pick)))
        took = f"{plan_s:.0f} s over {sweep_s:.0f} s for {len(swept)} recipes"
        targets.append(Target(f"{label}: {took}", plan_s / sweep_s, 0.25, True))
    print(markdown(rows), flush=True)
    return [*targets, Target(f"{label}: highest peak of {len(said)} said to fit, over it", highest / limit, 1, True)]


def time_plans() -> list[Target]:
    """The whole command, from a new process."""
    targets = []
    for arguments, most in _TIMED.items():
        started = time.monotonic()
        if (results := run_job("task=plan", "steps=10000", *arguments.split()))["status"] != "ok":
            raise SystemExit(f"{arguments}: {results['reason']}")
        targets.append(Target(f"{arguments}: seconds", time.monotonic() - started, most, True))
    return targets


def main() -> None:
    parser = argparse.ArgumentParser("check_plans", description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS, "speed"], help=f"of {', '.join(MODELS)}, speed")
    names = parser.parse_args().models
    if not set(names) <= {*MODELS, "speed"}:
        parser.error(f"choose from {', '.join(MODELS)}, speed")
    rows = []
    for name in names:
        rows += [target.row() for target in (time_plans() if name == "speed" else check_model(name))]
    print(markdown([("target", "measured", "must be", "result"), *rows]))
    raise SystemExit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
