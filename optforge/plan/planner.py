"""`optforge.plan`: from a workload to its best recipes, which are measured and verified if that is asked for."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace

import torch
from torch import nn

from optforge.batches.counts import CountFn
from optforge.batches.micro_batches import SplitFn
from optforge.errors import RecipeError, suggest
from optforge.estimate.estimator import Estimator, HardwareSource
from optforge.estimate.trace_cache import coupling_of, traced_step
from optforge.estimate.workload import Batch, Shape, Workload
from optforge.kernels.grouped_matmul import OLDEST_CAPABILITY
from optforge.plan.candidates import Candidate, Plan
from optforge.plan.evaluator import Evaluator
from optforge.plan.gpus import compare_gpus
from optforge.plan.measured_ranking import rank_by_measurement, with_verified_winner
from optforge.plan.reasons import when_compiling_pays, why_it_wins
from optforge.plan.remedies import what_would_fit, with_offloaded_activations
from optforge.plan.search import fastest, smallest
from optforge.plan.space import ModelSize, Space
from optforge.recipe.hardware import hardware_table, read_hardware
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.fusion import Fusion
from optforge.recipe.options.option import Machine
from optforge.recipe.recipe import Recipe, check_is_recipe, keys_set_in
from optforge.recipe.schema import Count, checked, parse
from optforge.recipe.settings import PlanSettings
from optforge.reporting.progress import Show, progress
from optforge.runtime.world import launched_ranks
from optforge.techniques.blocks import Blocks
from optforge.techniques.graphs import check_capturable
from optforge.tracing.traced_step import TracedStep
from optforge.training.model_options import LossFn, ModelOptions, TensorPlan

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def plan(
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], Batch],
    recipe: Recipe | None = None,
    *,
    optimizer: Callable[..., torch.optim.Optimizer],
    loss_fn: LossFn | None = None,
    hardware: HardwareSource = "local",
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
    """Finds the best recipes for a training. It works from estimates, so it may be for GPUs that this machine lacks.

    Args:
        make_model: Builds the model. It may be called several times. Its weights are allocated only for `measure`.
        make_batch: Returns the inputs and the target of one step, over all ranks.
        recipe: What is decided already. Each key that it sets stays as it is, and the plan chooses the others.
        optimizer: Builds the optimizer from a list of parameters, as `torch.optim.AdamW` does.
        loss_fn: Takes the model's output and the target, and returns the loss. None if the model returns its own.
        hardware: "local" for this machine, the name of a GPU such as "h100", or the path of a YAML file of its figures.
            "all" compares the built-in GPUs, each on the fewest ranks that fit.
        ranks: How many devices train together.
        steps: How many steps the training has. The compile time is spread over them.
        fixed: Further keys of the recipe to keep at their defaults, such as `["compile_mode"]`.
        objective: "speed" for the fastest recipes that fit, or "memory" for those that need least.
        memory_limit_gb: The GiB that each rank may use, if that is less than its device has.
        allow_lossy: Also tries options that change the maths, such as fp8 and quantized weights.
        measure: How many of the best recipes to run on this machine. They are then ranked by their measurements, and
            the winner is verified.
        top: How many recipes to list.
        prices: For `hardware="all"`, the price of one GPU-hour by the GPU's name, such as `{"h100": 2.5}`.
        mode: Where the operators' times come from: "learned", "roofline" or "measured", as in `optforge.estimate`.
        device: Which of this machine's devices "local" means. None takes a GPU if there is one.
        blocks: The repeated blocks, as classes or class names. None finds them.
        count_fn: Takes the inputs and the target of a micro-batch, and returns how many items its loss averages.
        split_fn: Takes the inputs, the target and a size, and yields micro-batches. None cuts the first dimension.
        tensor_plan: How tensor parallelism shards each layer, such as `{"blocks.*.up": "colwise"}`.

    Returns:
        The ranked recipes. If none fits, `best` is None and `why` says what would help.

    Raises:
        RecipeError: An argument is invalid, or a run would refuse every recipe that is open.
    """
    if recipe is None:
        recipe = Recipe()
    check_is_recipe(recipe)
    if isinstance(fixed, str):
        fixed = [fixed]
    recipe_keys = [field.name for field in fields(Recipe)]
    for name in fixed:
        if name not in recipe_keys:
            raise RecipeError(f"fixed has '{name}', which is no key of a recipe. {suggest(name, recipe_keys)}")
    steps = checked(Count, steps, "steps")
    ranks = checked(Count, ranks, "ranks")

    compares_gpus = hardware == "all"
    settings = parse(
        PlanSettings,
        {
            "objective": objective,
            "memory_limit_gb": memory_limit_gb,
            "allow_lossy": allow_lossy,
            "top": top,
            "measure": measure,
            "prices": prices or {},
            "hardware": "all" if compares_gpus else None,
        },
    )
    if compares_gpus:
        hardware = "local"
    options = ModelOptions(loss_fn, blocks, count_fn, split_fn, tensor_plan)
    workload = Workload.of(make_model, make_batch, optimizer, options)
    return make_plan(workload, recipe, fixed, settings, hardware, ranks, steps, mode, device)


def make_plan(
    workload: Workload,
    recipe: Recipe,
    fixed: Collection[str],
    settings: PlanSettings,
    hardware: HardwareSource,
    ranks: int,
    steps: int,
    mode: str,
    device: str | torch.device | None,
) -> Plan:
    """Makes the plan for `optforge.plan` and for `task=plan`. The arguments are those of `plan`."""
    _check_settings(settings, hardware)
    with progress() as show, _collecting_garbage_rarely():
        show("Tracing the model", 0, 1)
        coupling = None if recipe.allow_resplit else coupling_of(workload)
        all_fixed = {*fixed, *keys_set_in(recipe)}
        space = Space(recipe, all_fixed, workload.batch_size, settings.allow_lossy, keeps_split=bool(coupling))

        if settings.hardware == "all":
            space = _with_facts_of_model(space, workload, captures_experts=False)  # Some of the GPUs cannot.
            result = compare_gpus(workload, replace(space, is_survey=True), settings, mode, steps, show)
        else:
            estimator = Estimator(workload, hardware, mode, device, settings.memory_limit_gb)
            captures_experts = estimator.hardware.capability >= OLDEST_CAPABILITY
            space = _with_facts_of_model(space, workload, captures_experts)
            result = _plan_for_one_device(Evaluator(estimator, space, ranks, steps, show), settings, show)

    if not coupling:
        return result
    note = (
        f"The model couples the samples of a batch ({coupling}), so its split is kept. "
        "allow_resplit=true lets the plan change it."
    )
    return replace(result, notes=(note, *result.notes))


def _plan_for_one_device(evaluator: Evaluator, settings: PlanSettings, show: Show) -> Plan:
    search = fastest if settings.objective == "speed" else smallest
    wanted = max(settings.top, settings.measure)
    ranked = [candidate for candidate in search(evaluator, wanted) if candidate.estimate.verdict == "fits"]
    evaluator.check_any_runs()
    if not ranked:
        offloading = with_offloaded_activations(evaluator, show)
        if offloading:
            evaluator = offloading
            ranked = fastest(evaluator, wanted)

    notes = []
    failed: list[Candidate] = []
    if ranked and settings.measure:
        ranked, failed = rank_by_measurement(ranked, evaluator, settings, show)
        for candidate in failed:
            assert candidate.measured
            notes.append(f"{' '.join(candidate.overrides)} is left out: {candidate.measured.reason}")

    if ranked:
        best = ranked[0]
        why = why_it_wins(evaluator, best, settings.objective)
        notes += when_compiling_pays(evaluator, best)
        notes += best.estimate.notes
        # The winner's leanest relative gives the picture of speed against memory its other end.
        for recipe in evaluator.leanest():
            if _family_of(recipe) == _family_of(best.recipe):
                evaluator.candidate(recipe)
    elif failed:
        why = "None of the recipes ran when it was measured."
    else:
        why = what_would_fit(evaluator, show)

    listed = {candidate.recipe for candidate in (*ranked, *failed)}
    unlisted = [candidate for candidate in evaluator.estimated.values() if candidate.recipe not in listed]
    result = Plan(tuple(ranked), why, tuple(notes), others=(*failed, *unlisted))
    if ranked and settings.measure:
        show("Verifying the winner", 0, 1)
        return with_verified_winner(result, evaluator)
    return result


def _check_settings(settings: PlanSettings, hardware: HardwareSource) -> None:
    for name, price in settings.prices.items():
        if name not in hardware_table():
            raise RecipeError(f"plan.prices has no GPU '{name}'. {suggest(name, hardware_table())}")
        is_valid = price is None or (type(price) in (int, float) and price >= 0)
        if not is_valid:
            raise RecipeError(f"plan.prices.{name} must be the price of a GPU-hour, as a number, not {price!r}.")
    if settings.measure and (settings.hardware or read_hardware(hardware)):
        raise RecipeError("plan.measure runs recipes on this machine. Use hardware=local, or drop plan.measure.")
    if settings.measure and launched_ranks() > 1:
        raise RecipeError("plan.measure starts ranks of its own. Call it from a single process.")


def _with_facts_of_model(space: Space, workload: Workload, captures_experts: bool) -> Space:
    """Adds the model's size, and whether its step can be captured, as far as a plain trace shows them.

    `captures_experts` says whether the device has a grouped matmul that does not wait for the host.
    """
    size = None
    can_capture = False
    # A user's function may need the real weights. Whatever else is wrong will show in the search.
    with suppress(Exception):
        samples = min(2, workload.batch_size)
        # Unfused, experts have shapes that follow the routing, and PEFT computes their full gradients.
        traced = traced_step(workload, Recipe(fusion=Fusion("none", experts=True)), Machine(False), Shape(samples))
        if "experts" in traced.fusions:
            as_run = Recipe(fusion=Fusion("none", experts=True, lora=space.base.fusion.lora))
            traced = traced_step(workload, as_run, Machine(False), Shape(samples))
        size = _model_size(traced, samples, workload)
        optimizer = workload.optimizer([nn.Parameter(torch.zeros(2, 2))])
        check_capturable(optimizer, bool(space.base.fusion.optimizer))
        experts_would_wait = "experts" in traced.fusions and not (captures_experts and space.base.fusion.experts)
        can_capture = not traced.tests_values and not experts_would_wait
    return replace(space, size=size, can_capture=can_capture)


def _model_size(traced: TracedStep, samples: int, workload: Workload) -> ModelSize:
    replay = traced.replay
    lengths = workload.lengths
    share_of_real_tokens = lengths.mean / lengths.seq_len if lengths else 1
    return ModelSize(
        trained=sum(weight.numel for weight in replay.weights.values() if weight.trainable),
        frozen=sum(weight.numel for weight in replay.weights.values() if not weight.trainable),
        state=sum(replay.bytes_by_weight("optimizer_state").values()) / torch.float32.itemsize,
        flops=share_of_real_tokens * replay.matmul_flops / samples,
        tokens=traced.tokens / samples,
    )


def _family_of(recipe: Recipe) -> Recipe:
    return replace(recipe, checkpointing=Checkpointing(), micro_batch=None, memory_limit_gb=None)


@contextmanager
def _collecting_garbage_rarely() -> Iterator[None]:
    """A search makes millions of small objects and few cycles. Looking for those would take a third of its time."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
