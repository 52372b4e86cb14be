"""optforge.plan: from a workload to its best recipes, measured and verified if that is asked for."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from optforge.batches.micro_batches import CountFn, SplitFn
from optforge.errors import RecipeError, suggest
from optforge.estimate.estimator import Estimator
from optforge.estimate.workload import Workload
from optforge.plan.candidates import Candidate, Plan
from optforge.plan.gpus import compare_gpus
from optforge.plan.measure import measure as run_for_real
from optforge.plan.measure import time_in_turn
from optforge.plan.reasons import what_would_fit, when_compiling_pays, why_it_wins, with_offload
from optforge.plan.search import Search
from optforge.plan.space import ModelSize, Space
from optforge.recipe.hardware import hardware_table, read_hardware
from optforge.recipe.job import PlanSettings
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.fusion import Fusion
from optforge.recipe.options.option import Machine
from optforge.recipe.recipe import Recipe, check_is_recipe, keys_set_in
from optforge.recipe.schema import Count, checked, parse
from optforge.reporting.console import size
from optforge.reporting.progress import Show, progress
from optforge.runtime.memory import is_out_of_memory
from optforge.runtime.world import launched_ranks
from optforge.techniques.blocks import Blocks
from optforge.techniques.graphs import check_capturable
from optforge.tracing.traced_step import TracedStep
from optforge.training.model_options import LossFn, ModelOptions, TensorPlan
from optforge.verify.verdict import verify

_CLOSE = 1.3
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def plan(
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], tuple[Any, Any]],
    recipe: Recipe | None = None,
    *,
    optimizer: Callable[..., torch.optim.Optimizer],
    loss_fn: LossFn | None = None,
    hardware: Any = "local",
    ranks: int = 1,
    steps: int = 1000,
    fixed: Collection[str] = (),
    objective: str = "speed",
    memory_limit_gb: float | None = None,
    allow_lossy: bool = False,
    measure: int = 0,
    top: int = 5,
    prices: dict[str, float] | None = None,
    mode: str = "learned",
    device: str | torch.device | None = None,
    blocks: Blocks | None = None,
    count_fn: CountFn | None = None,
    split_fn: SplitFn | None = None,
    tensor_plan: TensorPlan | None = None,
) -> Plan:
    """Find the best recipes for a training. docs/plan.md describes the arguments."""
    recipe = Recipe() if recipe is None else recipe
    check_is_recipe(recipe)
    keys, fixed = [field.name for field in fields(Recipe)], [fixed] if isinstance(fixed, str) else fixed
    for name in set(fixed) - set(keys):
        raise RecipeError(f"fixed has '{name}', which is no key of a recipe. {suggest(name, keys)}")
    steps, ranks = checked(Count, steps, "steps"), checked(Count, ranks, "ranks")
    values: dict[str, Any] = {"objective": objective, "memory_limit_gb": memory_limit_gb, "allow_lossy": allow_lossy}
    values |= {"top": top, "measure": measure, "prices": prices or {}, "hardware": "all" if hardware == "all" else None}
    settings = parse(PlanSettings, values)
    options = ModelOptions(loss_fn, blocks, count_fn, split_fn, tensor_plan)
    workload = Workload.of(make_model, make_batch, optimizer, options)
    hardware = "local" if hardware == "all" else hardware
    return make_plan(workload, recipe, fixed, settings, hardware, ranks, steps, mode, device)


def make_plan(
    workload: Workload,
    recipe: Recipe,
    fixed: Collection[str],
    settings: PlanSettings,
    hardware: Any,
    ranks: int,
    steps: int,
    mode: str,
    device: Any,
) -> Plan:
    _check(settings, hardware)
    with progress() as show, _collecting_rarely():
        show("Tracing the model", 0, 1)
        space, notes = _space(workload, recipe, {*fixed, *keys_set_in(recipe)}, settings.allow_lossy)
        if settings.hardware == "all":
            found = compare_gpus(workload, replace(space, is_survey=True), settings, mode, steps, show)
            return replace(found, notes=(*notes, *found.notes))
        estimator = Estimator(workload, hardware, mode, device, settings.memory_limit_gb)
        search, count = Search(estimator, space, ranks, steps, show), max(settings.top, settings.measure)
        ranked = search.fastest(count) if settings.objective == "speed" else search.smallest(count)
        ranked = [each for each in ranked if each.estimate.verdict == "fits"]
        search.check_any_runs()
        if not ranked and (parking := with_offload(search, show)):
            search, ranked = parking, parking.fastest(count)
        failed: list[Candidate] = []
        if ranked and settings.measure:
            ranked, failed = _measured(ranked, search, settings, show)
            notes += [f"{' '.join(f.overrides)} is left out: {f.measured.reason}" for f in failed if f.measured]
        if ranked:
            why = why_it_wins(search, ranked[0], settings.objective)
            notes += [*when_compiling_pays(search, ranked[0]), *ranked[0].estimate.notes]
            for lean in search.leanest(lambda other: _family(other) == _family(ranked[0].recipe)):
                search.candidate(lean)  # the other end of the picture
        else:
            why = "None of the recipes ran when it was measured." if failed else what_would_fit(search, show)
        listed = {each.recipe for each in (*ranked, *failed)}
        others = (*failed, *(each for each in search.estimated.values() if each.recipe not in listed))
        found = Plan(tuple(ranked), why, tuple(notes), others)
        if ranked and settings.measure:
            show("Verifying the winner", 0, 1)
            return _verified(found, search)
        return found


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A search makes millions of small objects and few cycles. Looking for those would take a third of its time."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _check(settings: PlanSettings, hardware: Any) -> None:
    for name, price in settings.prices.items():
        if name not in hardware_table():
            raise RecipeError(f"plan.prices has no GPU '{name}'. {suggest(name, hardware_table())}")
        if price is not None and (type(price) not in (int, float) or not price >= 0):
            raise RecipeError(f"plan.prices.{name} must be the price of a GPU-hour, as a number, not {price!r}.")
    if settings.measure and (settings.hardware or read_hardware(hardware)):
        raise RecipeError("plan.measure runs recipes on this machine. Use hardware=local, or drop plan.measure.")
    if settings.measure and launched_ranks() > 1:
        raise RecipeError("plan.measure starts ranks of its own. Call it from a single process.")


def _space(workload: Workload, recipe: Recipe, fixed: set[str], allow_lossy: bool) -> tuple[Space, list[str]]:
    coupling = None if recipe.allow_resplit else workload.coupling()
    kept = f"The model couples the samples of a batch ({coupling}), so its split is kept."
    notes = [f"{kept} allow_resplit=true lets the plan change it."] if coupling else []
    size, can_capture = None, False
    with suppress(Exception):  # a user's function may need the real weights; what else is wrong shows in the search
        probe = workload.traced(Recipe(fusion=Fusion("none")), Machine(False), samples := min(2, workload.batch_size))
        size = _size_of(probe, samples, workload)
        check_capturable(workload.optimizer([nn.Parameter(torch.zeros(2, 2))]), bool(recipe.fusion.optimizer))
        can_capture = not probe.tests_values
    return Space(recipe, fixed, workload.batch_size, allow_lossy, bool(coupling), can_capture, size=size), notes


def _size_of(probe: TracedStep, samples: int, workload: Workload) -> ModelSize:
    replay, weights = probe.replay, probe.replay.weights.values()
    trained, frozen = (sum(each.numel for each in weights if each.trainable == trains) for trains in (True, False))
    state = sum(replay.bytes_by_weight("optimizer_state").values()) / 4
    real = float(workload.lengths.real.mean()) / workload.lengths.seq_len if workload.lengths else 1
    return ModelSize(trained, frozen, state, real * replay.matmul_flops / samples, probe.tokens / samples)


def _family(recipe: Recipe) -> Recipe:
    return replace(recipe, checkpointing=Checkpointing(), micro_batch=None, memory_limit_gb=None)


def _measured(
    ranked: list[Candidate], search: Search, settings: PlanSettings, show: Show
) -> tuple[list[Candidate], list[Candidate]]:
    """Those that ran come first, by their measurements. If none of the best runs, it goes on down the list."""
    estimator, waiting = search.estimator, list(ranked)
    assert estimator.device
    ran: list[Candidate] = []
    failed: list[Candidate] = []
    while waiting and (len(ran) + len(failed) < settings.measure or not ran):
        candidate = waiting.pop(0)
        show(f"Running {' '.join(candidate.overrides)}", len(ran) + len(failed), settings.measure)
        real = run_for_real(estimator.workload, candidate.recipe, search.ranks, estimator.device)
        needed = real.peak_reserved_bytes + candidate.estimate.context_bytes
        if real.status == "ok" and settings.memory_limit_gb and needed > candidate.estimate.capacity_bytes:
            real = replace(real, status="out_of_memory", reason=f"it took {size(needed)}, which is past the limit.")
        (ran if real.status == "ok" else failed).append(replace(candidate, measured=real))
    if settings.objective == "speed":
        ran = sorted(_timed_again(ran, search, show), key=lambda each: each.run_s(search.steps))
    else:
        ran.sort(key=lambda each: each.measured.peak_reserved_bytes if each.measured else 0)
    return ran + waiting, failed


def _timed_again(ran: list[Candidate], search: Search, show: Show) -> list[Candidate]:
    """Those that are too close to call, if they fit on one device together."""
    real, estimator = {each.recipe: each.measured for each in ran if each.measured}, search.estimator
    close = [each for each in ran if each.run_s(search.steps) < _CLOSE * min(e.run_s(search.steps) for e in ran)]
    needed = sum(real[each.recipe].peak_reserved_bytes for each in close)
    if len(close) < 2 or search.ranks > 1 or needed > estimator.hardware.memory_gb * 2**30 / 2:
        return ran
    show("Timing the best in turn", 0, 1)
    assert estimator.device
    recipes = [each.recipe for each in close]
    for recipe, ms in zip(recipes, time_in_turn(estimator.workload, recipes, estimator.device), strict=True):
        real[recipe] = replace(real[recipe], step_time_ms=ms)
    return [replace(each, measured=real[each.recipe]) for each in ran]


def _verified(found: Plan, search: Search) -> Plan:
    workload = search.estimator.workload
    try:
        verdict = verify(
            workload.make_model,
            lambda: workload.take(workload.batch_size),
            found.candidates[0].recipe,
            optimizer=workload.optimizer,
            ranks=search.ranks,
            device=search.estimator.device,
            **workload.options.as_keywords(),
        )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) and "OutOfMemoryError" not in str(error):
            raise
        note = "The winner is not verified: the plain loop does not fit. Run task=verify with a smaller batch."
        return replace(found, notes=(*found.notes, note))
    return replace(found, verdict=verdict)
