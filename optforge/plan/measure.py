"""Runs a workload's step for real, in fresh processes."""

import functools
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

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

_TIMED_MS, _FEWEST_STEPS, _MOST_STEPS = 2000, 3, 100
_FEWEST_ROUNDS = 9


@dataclass(frozen=True)
class Measurement:
    status: str  # as in results.json
    reason: str | None = None
    step_time_ms: float = 0.0
    peak_active_bytes: int = 0
    peak_reserved_bytes: int = 0  # on a CPU the same as active
    warmup_s: float = 0.0  # what the first steps took beyond a step's time


def measure(workload: Workload, recipe: Recipe, ranks: int, device: torch.device) -> Measurement:
    """A run that fails, even one that the system kills, gives a status."""
    try:
        found = launch(ranks, _on_each_rank, replace(workload, _traces={}), recipe, ranks, device)
    except RecipeError as error:
        return Measurement("refused", str(error))
    except RankDiedError as error:
        return Measurement("out_of_memory" if "-9" in str(error) else "failed", str(error))
    except RuntimeError as error:  # its text is a rank's traceback
        full = is_out_of_memory(error) or "OutOfMemoryError" in str(error) or "MemoryError" in str(error)
        return Measurement("out_of_memory" if full else "failed", str(error).strip().splitlines()[-1])
    return Measurement("ok", None, *map(max, zip(*found, strict=True)))


def time_in_turn(workload: Workload, recipes: Sequence[Recipe], device: torch.device) -> list[float]:
    """Step times on one rank, taken step by step in turn, so that a drift of the machine's speed hits all alike."""
    return launch(1, _in_turn, replace(workload, _traces={}), recipes, device)[0]


@no_logging()
def _in_turn(workload: Workload, recipes: Sequence[Recipe], device: torch.device) -> list[float]:
    batch, steps = _batch(workload, 1), []
    with ExitStack() as stack:
        for recipe in recipes:
            run = apply_recipe(
                workload.make_model(), workload.optimizer, recipe, device=device, **workload.options.as_keywords()
            )
            steps.append(functools.partial(stack.enter_context(run).step, *batch))
            ms = time_ms(steps[-1], device, 5)[-1]
        count = min(_MOST_STEPS, max(_FEWEST_ROUNDS, round(_TIMED_MS / ms)))
        rounds = [[time_ms(step, device, 2)[1] for step in steps] for _ in range(count)]
    usual = statistics.median(map(statistics.mean, rounds))
    return [usual * statistics.median(each[n] / statistics.mean(each) for each in rounds) for n in range(len(steps))]


def _batch(workload: Workload, data_ranks: int) -> Batch:
    return (workload.take_real or workload.take)(workload.batch_size // data_ranks)


@no_logging()
def _on_each_rank(
    workload: Workload, recipe: Recipe, ranks: int, device: torch.device
) -> tuple[float, int, int, float]:
    world = World(pick_device(device.type if ranks > 1 else device), alone=runs_alone(recipe))
    device, on_gpu = world.device, device.type == "cuda"
    torch.manual_seed(0)
    batch = map_tensors(torch.clone, _batch(workload, Layout.of(recipe, ranks).data_ranks))
    with apply_recipe(
        workload.make_model(), workload.optimizer, recipe, device=device, **workload.options.as_keywords()
    ) as run:
        started = time.perf_counter()
        for _ in range(2):
            run.step(*batch)
        synchronize(device)
        first_ms = 1e3 * (time.perf_counter() - started)
        with track_memory(device) as memory:  # the step that cuda_graphs=step captures
            run.step(*batch)
        active = memory.peak_bytes
        times = time_ms(lambda: run.step(*batch), device, 1)
        more = world.broadcast(min(_MOST_STEPS, max(_FEWEST_STEPS - 1, round(_TIMED_MS / times[0]))))
        ms = statistics.median(times + time_ms(lambda: run.step(*batch), device, more))
    return ms, active, memory.peak_reserved_bytes if on_gpu else active, max(0, first_ms - 2 * ms) / 1e3
