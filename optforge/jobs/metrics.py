"""The figures that train and bench both report."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optforge.data.samples import Batch
from optforge.errors import first_line
from optforge.jobs.context import Context
from optforge.losses.scoring import score
from optforge.models.bundle import ModelBundle
from optforge.runtime.ceilings import peak_flops
from optforge.runtime.devices import synchronize, threads_of
from optforge.runtime.memory import MemoryReading, peak_rss_bytes
from optforge.runtime.quiet import no_logging
from optforge.techniques.experts import group_experts, is_experts
from optforge.techniques.patches import Patches
from optforge.tracing.flops import training_flops
from optforge.training.managed_run import ManagedRun
from optforge.training.step_log import tokens_in

# The first step creates the optimizer's state and compiles, the second lets DDP and ZeRO-3 settle, and the third is
# captured or has its memory measured.
WARM_UP_STEPS = 3
_TOP_OPERATORS = 12


def flops_per_token(context: Context, bundle: ModelBundle, batch: Batch) -> float | None:
    """Call it before the recipe is applied."""
    if context.world.rank:
        return None
    try:
        with no_logging(), Patches() as patches:
            for experts in filter(is_experts, bundle.model.modules()):
                group_experts(experts, patches)  # whose shapes do not depend on the routing
            flops = training_flops(bundle.model, *batch, lambda out, target: score(out, target, bundle.loss_fn).loss)
    except Exception as error:  # a model may branch on values, which fake tensors lack
        context.say(f"No MFU: the model's FLOPs cannot be counted ({first_line(error)[:120]}).")
        return None
    return flops / tokens_in(batch[0])[1]


def ceiling(context: Context) -> dict[str, Any]:
    """The peak of all the job's devices. The ranks of one machine share its CPU, which the first measures alone."""
    world, found = context.world, {}
    world.exchange(0)
    if world.rank == 0:
        on_cpu = world.device.type == "cpu"
        with threads_of(world.local_size):
            rate, source = peak_flops(world.device, context.job.recipe.precision)
        found = {"peak_flops": rate * world.size / (world.local_size if on_cpu else 1), "peak_flops_source": source}
    return world.broadcast(found)


def memory_figures(run: ManagedRun, reading: MemoryReading) -> dict[str, Any]:
    """Of the fullest rank."""
    on_gpu = run.device.type == "cuda"
    figures = {"peak_memory_bytes": reading.peak_bytes, "peak_rss_bytes": peak_rss_bytes()}
    if on_gpu:
        figures["peak_reserved_bytes"] = reading.peak_reserved_bytes
    all_ranks = run.backend.mesh.all_ranks.gather(figures)
    most: dict[str, Any] = {key: max(rank[key] for rank in all_ranks) for key in figures}
    if len(all_ranks) > (each := run.backend.mesh.stage_group.size):
        most["stage_peak_memory_bytes"] = [rank["peak_memory_bytes"] for rank in all_ranks[::each]]
    return most


def stage_figures(context: Context, run: ManagedRun, steps: int, step_time_ms: float) -> dict[str, Any]:
    """Of a pipeline's last `steps`. With profile=true it also draws the last."""
    if not context.job.recipe.pipeline.is_on:
        return {}
    from optforge.parallel.pipeline.figures import last_timeline, pipeline_figures

    backend: Any = run.backend
    timeline = last_timeline(backend) if context.job.profile else None
    if timeline and context.world.rank == 0:
        from optforge.reporting.timeline import draw_timeline

        path = draw_timeline(timeline, f"pipeline={context.job.recipe.pipeline.name}", context.folder)
        context.say(f"Timeline: {path}")
        context.emit({"picture": "timeline", "path": str(path)})
    return pipeline_figures(backend, steps, step_time_ms)


@contextmanager
def profiled(context: Context, tables: list[str]) -> Iterator[None]:
    """Writes a trace for each rank, and adds the table of the top operators to `tables`."""
    on_gpu = context.world.device.type == "cuda"
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        yield
        synchronize(context.world.device)
    trace = context.folder / f"trace_rank{context.world.rank}.json"
    profile.export_chrome_trace(str(trace))
    field = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    operators = sorted(((getattr(each, field), each.count, each.key) for each in profile.key_averages()), reverse=True)
    total = sum(time for time, _, _ in operators) or 1
    top = operators[:_TOP_OPERATORS]
    lines = [f"{time / total:6.1%} {time / 1e3:9.1f} {calls:7}  {name[:56]}" for time, calls, name in top]
    header = " share        ms   calls  top operators, by their own time"
    tables.append("\n".join(["", header, *lines, f"Trace: {trace}"]))
