"""Which GPU a workload needs: for each kind, the fewest that it fits on."""

from dataclasses import replace

from optforge.errors import RecipeError
from optforge.estimate.estimator import MARGIN, Estimator
from optforge.estimate.size_search import largest_fitting
from optforge.estimate.workload import Workload
from optforge.plan.candidates import Candidate, GpuChoice, Plan
from optforge.plan.reasons import MOST_RANKS, can_fit
from optforge.plan.search import Search
from optforge.plan.space import Space
from optforge.recipe.hardware import Hardware, hardware_table
from optforge.recipe.job import PlanSettings
from optforge.recipe.layout import Layout
from optforge.recipe.recipe import check_hardware
from optforge.reporting.progress import Show

_LARGEST_MICRO_BATCH = 4096


def compare_gpus(workload: Workload, space: Space, settings: PlanSettings, mode: str, steps: int, show: Show) -> Plan:
    gpus: list[GpuChoice] = []
    for gpu in hardware_table().values():

        def tell(text: str, *_: float, name: str = gpu.name) -> None:
            show(f"{name}: {text}", len(gpus), len(hardware_table()))

        estimator = Estimator(workload, gpu, mode, limit_gb=settings.memory_limit_gb)
        gpus.append(_choice(estimator, space, settings, steps, tell))
    fitting = [(gpu, gpu.best) for gpu in gpus if gpu.best]
    if not fitting:
        return Plan(why=f"It fits on none of these GPUs. {gpus[-1].note}", gpus=tuple(gpus))
    if any(gpu.cost is not None for gpu, _ in fitting):
        fitting.sort(key=lambda pair: float("inf") if pair[0].cost is None else pair[0].cost)
        what, notes = "The cheapest with a price", []
    else:
        fitting.sort(key=lambda pair: (pair[1].ranks, pair[0].hours))
        what = "The fastest on the fewest GPUs"
        notes = ["For costs, give the price of a GPU-hour, as in plan.prices.h100=2.5."]
    why = f"{what} is {fitting[0][1].ranks} x {fitting[0][0].hardware}."
    notes.insert(0, f"Hours are for steps={steps}. The largest batch is with no accumulation.")
    said = dict.fromkeys(note for _, each in fitting for note in each.estimate.notes if "this GPU" not in note)
    notes += [note for note in said if not any(other.startswith(f"{note[:-1]},") for other in said)]
    if unchecked := [gpu.hardware for gpu, _ in fitting if not hardware_table()[gpu.hardware].is_checked]:
        notes.append(f"No published run has checked the figures of {', '.join(unchecked)}.")
    return Plan(tuple(each for _, each in fitting), why, tuple(notes), gpus=tuple(gpus))


def _choice(estimator: Estimator, space: Space, settings: PlanSettings, steps: int, show: Show) -> GpuChoice:
    gpu = estimator.hardware
    try:
        check_hardware(space.base, gpu.machine)
    except RecipeError as error:
        return GpuChoice(gpu.name, None, None, None, None, str(error))
    counts = [n for n in range(1, min(space.batch_size, MOST_RANKS) + 1) if space.batch_size % n == 0]
    counts = [n for n in counts if n <= gpu.gpus_per_node or n % gpu.gpus_per_node == 0]
    for ranks in counts:
        if can_fit(estimator, space, ranks, show):
            search = Search(estimator, space, ranks, steps, show)
            found = search.fastest(1) if settings.objective == "speed" else search.smallest(1)
            if found:
                hours, price = found[0].run_s(steps) / 3600, settings.prices.get(gpu.name)
                cost = None if price is None else price * ranks * hours
                return GpuChoice(gpu.name, found[0], _largest_batch(estimator, found[0]), hours, cost, _lacks(gpu))
    return GpuChoice(gpu.name, None, None, None, None, f"Not on {counts[-1]}, the most that share this batch evenly.")


def _largest_batch(estimator: Estimator, best: Candidate) -> int | None:
    replicas = Layout.of(best.recipe, best.ranks).data_ranks
    if replicas < best.ranks:  # a pipeline always accumulates
        return None
    whole = replace(best.recipe, micro_batch=None, memory_limit_gb=None)

    def excess(samples: int) -> float:
        larger = estimator.with_batch(samples * replicas)
        return larger.excess_bytes(larger.step(whole, best.ranks))

    found = best.estimate  # its activations grow with the batch, which gives the first guess
    samples = (
        best.recipe.micro_batch
        if isinstance(best.recipe.micro_batch, int)
        else estimator.workload.batch_size // replicas
    )
    spare = (1 - MARGIN) * found.capacity_bytes - best.needed_bytes
    first = samples + int(samples * spare / max(1, found.breakdown["activations"], best.needed_bytes / 2))
    most = estimator.workload.batch_size if estimator.workload.options.split_fn else _LARGEST_MICRO_BATCH
    return replicas * largest_fitting(excess, min(first, most), most)


def _lacks(gpu: Hardware) -> str:
    return "it has no bf16 or tf32" if gpu.capability < (8, 0) else ""
