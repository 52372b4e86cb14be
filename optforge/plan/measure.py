"""Runs a workload's step for real, in fresh processes, so that a crash or a leftover of one recipe harms no other."""

import functools
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from optforge.api import apply_recipe
from optforge.errors import RecipeError
from optforge.estimate.workload import Batch, Workload
from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe, runs_alone
from optforge.runtime.clock import time_ms
from optforge.runtime.devices import pick_device, synchronize
from optforge.runtime.launcher import RankDiedError, launch
from optforge.runtime.memory import is_out_of_memory, track_memory
from optforge.runtime.quiet import no_logging
from optforge.runtime.trees import map_tensors
from optforge.runtime.world import World
from optforge.training.run import Run

_WARM_UP_STEPS = 2
_TIMED_MS = 2000  # steps are timed for about this long, within the limits below
_FEWEST_STEPS = 3
_FEWEST_ROUNDS = 9  # when recipes take turns
_MOST_STEPS = 100


@dataclass(frozen=True)
class Measurement:
    """What a recipe took when it ran on this machine. Each figure is the largest of any rank.

    Attributes:
        status: "ok", "refused", "out_of_memory" or "failed", as in results.json. Unless it is "ok", the figures may
            be 0.
        reason: What went wrong, or None.
        step_time_ms: The median time of a steady step.
        peak_active_bytes: The most bytes in live tensors during a step.
        peak_reserved_bytes: The most bytes that CUDA's caching allocator reserved. On a CPU it equals the active peak.
        warmup_s: What the first steps took beyond a steady step's time, which is mostly compiling.
    """

    status: str
    reason: str | None = None
    step_time_ms: float = 0.0
    peak_active_bytes: int = 0
    peak_reserved_bytes: int = 0
    warmup_s: float = 0.0


def measure(workload: Workload, recipe: Recipe, ranks: int, device: torch.device) -> Measurement:
    """Runs a few steps on that many ranks. A run that fails, even one that the system kills, gives a status."""
    try:
        by_rank: list[Measurement] = launch(ranks, _measure_rank, workload.without_traces(), recipe, ranks, device)
    except RecipeError as error:
        return Measurement("refused", str(error))
    except RankDiedError as error:
        was_killed = "-9" in str(error)  # as the system does to a process that takes too much memory
        return Measurement("out_of_memory" if was_killed else "failed", str(error))
    except RuntimeError as error:  # its text is a rank's traceback
        ran_out = is_out_of_memory(error) or "MemoryError" in str(error)
        last_line = str(error).strip().splitlines()[-1]
        return Measurement("out_of_memory" if ran_out else "failed", last_line)
    return Measurement(
        "ok",
        step_time_ms=max(rank.step_time_ms for rank in by_rank),
        peak_active_bytes=max(rank.peak_active_bytes for rank in by_rank),
        peak_reserved_bytes=max(rank.peak_reserved_bytes for rank in by_rank),
        warmup_s=max(rank.warmup_s for rank in by_rank),
    )


def time_in_turn(workload: Workload, recipes: Sequence[Recipe], device: torch.device) -> list[float]:
    """Returns the step time of each recipe on one rank, in milliseconds. All have to fit on the device together.

    The recipes take turns step by step, so that a drift of the machine's speed hits all alike.
    """
    (times,) = launch(1, _time_in_turn_here, workload.without_traces(), recipes, device)
    return times


@no_logging()
def _measure_rank(workload: Workload, recipe: Recipe, ranks: int, device: torch.device) -> Measurement:
    own_device = pick_device(device.type if ranks > 1 else device)
    world = World(own_device, alone=runs_alone(recipe))
    device = world.device
    torch.manual_seed(0)
    batch = map_tensors(torch.clone, _batch_of_one_rank(workload, Layout.of(recipe, ranks).data_ranks))
    with _start_run(workload, recipe, device) as run:
        step = functools.partial(run.step, *batch)
        started = time.perf_counter()
        for _ in range(_WARM_UP_STEPS):
            step()
        synchronize(device)
        warm_up_ms = 1e3 * (time.perf_counter() - started)

        with track_memory(device) as memory:  # this is the step that cuda_graphs=step captures
            step()
        active_bytes = memory.peak_bytes

        (first_ms,) = time_ms(step, device, 1)
        further_steps = world.broadcast(_steps_to_time(first_ms, fewest=_FEWEST_STEPS - 1))
        step_ms = statistics.median([first_ms, *time_ms(step, device, further_steps)])
    return Measurement(
        "ok",
        step_time_ms=step_ms,
        peak_active_bytes=active_bytes,
        peak_reserved_bytes=memory.peak_reserved_bytes if device.type == "cuda" else active_bytes,
        warmup_s=max(0, warm_up_ms - _WARM_UP_STEPS * step_ms) / 1e3,
    )


@no_logging()
def _time_in_turn_here(workload: Workload, recipes: Sequence[Recipe], device: torch.device) -> list[float]:
    batch = _batch_of_one_rank(workload, data_ranks=1)
    with ExitStack() as stack:
        steps = []
        for recipe in recipes:
            run = stack.enter_context(_start_run(workload, recipe, device))
            step = functools.partial(run.step, *batch)
            *_, warm_ms = time_ms(step, device, 5)
            steps.append(step)
        # In each turn a recipe takes two steps. The first brings its weights back into the caches, and does not count.
        rounds = []
        for _ in range(_steps_to_time(warm_ms, fewest=_FEWEST_ROUNDS)):
            rounds.append([time_ms(step, device, 2)[-1] for step in steps])

    # Each time is taken relative to its round's mean, which cancels the drift between rounds.
    round_means = [statistics.mean(times) for times in rounds]
    usual_mean = statistics.median(round_means)
    step_times = []
    for of_recipe in zip(*rounds, strict=True):
        ratios = [ms / mean for ms, mean in zip(of_recipe, round_means, strict=True)]
        step_times.append(usual_mean * statistics.median(ratios))
    return step_times


def _start_run(workload: Workload, recipe: Recipe, device: torch.device) -> Run:
    model = workload.make_model()
    return apply_recipe(model, workload.optimizer, recipe, device=device, **workload.options.as_keywords())


def _batch_of_one_rank(workload: Workload, data_ranks: int) -> Batch:
    take = workload.take_real or workload.take
    return take(workload.batch_size // data_ranks)


def _steps_to_time(step_ms: float, fewest: int) -> int:
    return min(_MOST_STEPS, max(fewest, round(_TIMED_MS / step_ms)))
