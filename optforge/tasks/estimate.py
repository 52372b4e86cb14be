"""task=estimate."""

from dataclasses import asdict
from typing import Any

from optforge.estimate.estimator import Estimator
from optforge.estimate.result import Estimate
from optforge.jobs.context import Context
from optforge.jobs.job_workload import as_it_would_train, described, ranks_of, workload_of
from optforge.plan.measure import Measurement, measure
from optforge.recipe.layout import Layout
from optforge.reporting.console import size
from optforge.reporting.memory_picture import draw_memory


def run_task(context: Context) -> None:
    job = context.job
    if job.estimate.cases:
        from optforge.jobs.estimate_cases import run_cases

        run_cases(context)
        return
    job = as_it_would_train(job)
    if job.recipe.micro_batch != context.job.recipe.micro_batch:
        context.say(f"A training splits its batches by tokens, so this is for micro_batch={job.recipe.micro_batch}.")
    workload, interface = workload_of(job)
    ranks = ranks_of(job)
    if job.estimate.check:
        Layout.of(job.recipe, ranks).check_batch(job.batch_size)
    estimator = Estimator(workload, job.hardware, job.estimate.mode, job.device)
    found = estimator.estimate(job.recipe, ranks)
    name, plural = described(job, interface), "s" if ranks > 1 else ""
    context.say(f"{name}, on {ranks} rank{plural}: a {found.mode} estimate\n\n{found}")
    context.report(estimate=found.as_dict(), metrics=predicted_metrics(found), applied={"ranks": ranks})
    fullest = max(found.ranks, key=lambda rank: rank.peak_reserved_bytes)
    title = f"One step of {name}" + (f", rank {fullest.ranks}" if ranks > 1 else "")
    path = draw_memory(fullest.history, found.capacity_bytes - found.context_bytes, title, context.folder)
    context.emit({"picture": "memory", "path": str(path)})
    context.say(f"Picture: {path}")
    if job.estimate.check:
        assert estimator.device
        real = measure(estimator.workload, job.recipe, ranks, estimator.device)
        context.report(estimate={"measured": asdict(real)})
        if real.status == "ok":
            context.say(_side_by_side(found, real))
        else:
            context.emit({"status": real.status, "reason": f"The real run did not finish: {real.reason}"})


def predicted_metrics(found: Estimate) -> dict[str, Any]:
    """Under the names of a run's metrics, so that a sweep of estimates can be ranked and compared."""
    figures = {key: getattr(found, key) for key in ("step_time_ms", "tokens_per_s", "mfu")}
    return figures | {"peak_memory_bytes": found.peak_active_bytes}


def _side_by_side(found: Estimate, real: Measurement) -> str:
    shown: Any = {"peak_active_bytes": size, "peak_reserved_bytes": size, "step_time_ms": "{:,.1f} ms".format}
    lines = [f"\n{'':15}{'estimated':>13}{'measured':>13}{'error':>9}"]
    for key, show in shown.items():
        if key != "peak_reserved_bytes" or found.context_bytes:
            ours, theirs, label = getattr(found, key), getattr(real, key), " ".join(key.split("_")[:2])
            lines.append(f"{label:15}{show(ours):>13}{show(theirs):>13}{ours / theirs - 1:>+9.1%}")
    return "\n".join(lines)
