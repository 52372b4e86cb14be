"""plan.hardware=all: finds, for each kind of GPU, the fewest that a workload fits on, and ranks those choices."""

import functools
import math
from dataclasses import replace

from optforge.errors import RecipeError
from optforge.estimate.estimator import Estimator
from optforge.estimate.workload import Workload
from optforge.plan.candidates import Candidate, GpuChoice, Plan
from optforge.plan.evaluator import Evaluator
from optforge.plan.largest_batch import LargestBatches
from optforge.plan.remedies import MOST_RANKS, any_that_fits
from optforge.plan.search import fastest, smallest
from optforge.plan.space import Space, varied
from optforge.recipe.hardware import Hardware, hardware_table
from optforge.recipe.recipe import check_hardware
from optforge.recipe.settings import PlanSettings
from optforge.reporting.progress import Show


def compare_gpus(workload: Workload, space: Space, settings: PlanSettings, mode: str, steps: int, show: Show) -> Plan:
    """Plans for each built-in GPU. The cheapest comes first, or without prices the fastest on the fewest GPUs."""
    choices: list[GpuChoice] = []
    largest_batches = LargestBatches()
    for done, gpu in enumerate(hardware_table().values()):
        estimator = Estimator(workload, gpu, mode, limit_gb=settings.memory_limit_gb)
        show_for_gpu = functools.partial(_show_among_gpus, show, gpu.name, done)
        choice = _choose(estimator, space, settings, steps, show_for_gpu)
        if choice.best:
            choice = replace(choice, largest_batch=largest_batches.of(estimator, choice.best))
        choices.append(choice)

    fitting = [choice for choice in choices if choice.best]
    if not fitting:
        return Plan(why=f"It fits on none of these GPUs. {choices[-1].note}", gpus=tuple(choices), steps=steps)

    notes = [f"Hours are for steps={steps}. The largest batch is with no accumulation."]
    if any(choice.cost is not None for choice in fitting):
        fitting.sort(key=lambda choice: math.inf if choice.cost is None else choice.cost)
        criterion = "The cheapest with a price"
    else:
        fitting.sort(key=lambda choice: (_best_of(choice).ranks, choice.hours))
        criterion = "The fastest on the fewest GPUs"
        notes.append("For costs, give the price of a GPU-hour, as in plan.prices.h100=2.5.")
    # A GPU that torch's default wheels do not run on wins only if no other fits.
    fitting.sort(key=lambda choice: hardware_table()[choice.hardware].torch_build is not None)
    winner = fitting[0]
    why = f"{criterion} is {_best_of(winner).ranks} x {winner.hardware}."

    candidates = tuple(_best_of(choice) for choice in fitting)
    notes += _merged_notes(candidates)
    unchecked = [choice.hardware for choice in fitting if not hardware_table()[choice.hardware].is_checked]
    if unchecked:
        notes.append(f"No published run has checked the figures of {', '.join(unchecked)}.")
    return Plan(candidates, why, tuple(notes), gpus=tuple(choices), steps=steps)


def _show_among_gpus(show: Show, name: str, gpus_done: int, text: str, *_: float) -> None:
    """Shows what one GPU's search is doing, on a bar that counts GPUs."""
    show(f"{name}: {text}", gpus_done, len(hardware_table()))


def _best_of(choice: GpuChoice) -> Candidate:
    assert choice.best
    return choice.best


def _merged_notes(candidates: tuple[Candidate, ...]) -> list[str]:
    """Returns each note of the estimates once, except those on one GPU and lists that another note continues."""
    all_notes = (note for candidate in candidates for note in candidate.estimate.notes)
    distinct = dict.fromkeys(note for note in all_notes if "this GPU" not in note)
    merged = []
    for note in distinct:
        continued = note[:-1] + ","  # "Not checked: a." adds nothing to "Not checked: a, b."
        if not any(other.startswith(continued) for other in distinct):
            merged.append(note)
    return merged


def _choose(estimator: Estimator, space: Space, settings: PlanSettings, steps: int, show: Show) -> GpuChoice:
    """Tries ever more GPUs of one kind, and returns the best recipe on the first number that fits."""
    gpu = estimator.hardware
    try:
        check_hardware(space.base, gpu.machine)
    except RecipeError as error:
        return GpuChoice(gpu.name, note=str(error))

    search = fastest if settings.objective == "speed" else smallest
    counts = _counts_to_try(gpu, space.batch_size)
    for ranks in counts:
        try:
            evaluator = Evaluator(estimator, space, ranks, steps, show)
        except RecipeError:
            continue
        # A search in which nothing fits is the slowest kind, so a doubtful case gets a quick check first.
        if not _fits_easily(evaluator) and any_that_fits(estimator, space, ranks, show) is None:
            continue
        found = [candidate for candidate in search(evaluator, 1) if evaluator.fits(candidate)]
        if not found:
            continue
        best = found[0]
        hours = best.run_s(steps) / 3600
        price = settings.prices.get(gpu.name)
        cost = None if price is None else price * ranks * hours
        return GpuChoice(gpu.name, best, hours=hours, cost=cost, note=_what_it_lacks(gpu))
    return GpuChoice(gpu.name, note=f"Not on {counts[-1]}, the most that share this batch evenly.")


def _what_it_lacks(gpu: Hardware) -> str:
    lacks = []
    if gpu.capability < (8, 0):
        lacks.append("it has no bf16 or tf32")
    if gpu.torch_build:
        lacks.append(f"it needs torch built for {gpu.torch_build}")
    return "; ".join(lacks)


def _fits_easily(evaluator: Evaluator) -> bool:
    """Tells whether arithmetic says that a half precision fits without checkpointing. A search needs its trace too."""
    least_checkpointing = evaluator.space.checkpointings()[0]
    for leanest in evaluator.leanest():
        if leanest.precision.in_half and not leanest.pipeline.is_on and evaluator.arithmetic_ms(leanest) < math.inf:
            recipe = varied(leanest, checkpointing=least_checkpointing)
            if recipe and evaluator.rough_excess(recipe) <= 0:
                return True
    return False


def _counts_to_try(gpu: Hardware, batch_size: int) -> list[int]:
    """Returns the numbers of GPUs that divide the batch, and are within one node or fill all of their nodes."""
    divisors = [count for count in range(1, min(batch_size, MOST_RANKS) + 1) if batch_size % count == 0]
    return [count for count in divisors if count <= gpu.gpus_per_node or count % gpu.gpus_per_node == 0]
