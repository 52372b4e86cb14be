"""From a workload and a recipe to an estimate."""

import copy
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.batches.micro_batches import CountFn, SplitFn, micro_batch_size
from optforge.errors import RecipeError
from optforge.estimate.likely_error import likely_error
from optforge.estimate.measured_costs import MeasuredCostModel
from optforge.estimate.ranks.rank import Simulation
from optforge.estimate.result import ROLES, Estimate, RankMemory, Verdict
from optforge.estimate.simulated_step import SimulatedStep
from optforge.estimate.size_search import largest_fitting
from optforge.estimate.workload import Workload
from optforge.recipe.hardware import Hardware, read_hardware
from optforge.recipe.layout import Layout
from optforge.recipe.options.fusion import Fusion
from optforge.recipe.options.pipeline import Pipeline
from optforge.recipe.options.precision import Precision
from optforge.recipe.recipe import Recipe, check_hardware, check_is_recipe, options_of
from optforge.recipe.schema import Count, checked, option_error
from optforge.runtime.ceilings import local_hardware
from optforge.runtime.devices import pick_device
from optforge.techniques.blocks import Blocks
from optforge.techniques.cpu.heap import keep_freed_memory
from optforge.techniques.cpu.matmul import speed_up_cpu_matmuls
from optforge.techniques.patches import Patches
from optforge.techniques.precision.casting import set_precision
from optforge.tracing.cost_model import CostModel
from optforge.tracing.curves import learned_curve, roofline_curve, source_of_curves
from optforge.tracing.memory_ledger import MemoryLedger
from optforge.training.model_options import LossFn, ModelOptions, TensorPlan

MODES = ("learned", "roofline", "measured")
MARGIN = 0.05  # of the memory; what needs more than the rest is "tight"
_CONTEXT_BYTES, _NCCL_BYTES = 3 * 2**28, 2**30
_STEPS_REPLAYED = 2  # the first creates the optimizer's state
_MODULES_LISTED, _POINTS = 8, 600


def estimate(
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], tuple[Any, Any]],
    recipe: Recipe,
    *,
    optimizer: Callable[..., torch.optim.Optimizer],
    loss_fn: LossFn | None = None,
    hardware: Any = "local",
    ranks: int = 1,
    mode: str = "learned",
    device: str | torch.device | None = None,
    blocks: Blocks | None = None,
    count_fn: CountFn | None = None,
    split_fn: SplitFn | None = None,
    tensor_plan: TensorPlan | None = None,
) -> Estimate:
    """Predict one training step without running it. docs/estimate.md describes the arguments."""
    options = ModelOptions(loss_fn, blocks, count_fn, split_fn, tensor_plan)
    workload = Workload.of(make_model, make_batch, optimizer, options)
    return Estimator(workload, hardware, mode, device).estimate(recipe, ranks)


class Estimator:
    """Owns the cost models of one kind of device, and turns one workload's traces into estimates for it."""

    def __init__(
        self, workload: Workload, hardware: Any, mode: str, device: Any = None, limit_gb: float | None = None
    ) -> None:
        if mode not in MODES:
            raise option_error("estimate.mode", mode, MODES)
        named = read_hardware(hardware)
        if named and mode == "measured":
            raise RecipeError(f"estimate.mode=measured times this machine, not a {named.name}. Use hardware=local.")
        self.workload, self.mode, self.device = workload, mode, None if named else pick_device(device)
        self.hardware: Hardware = named or local_hardware(pick_device(device))
        self.on_gpu = self.hardware.machine.cuda
        self.limit_gb = limit_gb
        self.notes = []
        if mode == "learned" and not self.on_gpu:
            self.mode = "measured"
            note = "A CPU has no learned timings, so its operators were timed here (estimate.mode=measured)."
            self.notes.append(note)
        elif mode == "learned" and (source := source_of_curves(self.hardware)) != self.hardware.name:
            self.notes.append(f"There are no timings of this GPU. Those of the {source} are scaled by its ceilings.")
        if self.on_gpu and mode != "measured" and not self.hardware.is_checked:
            self.notes.append("No published run has checked the figures of this GPU.")
        self._cost_models: dict[Any, CostModel] = {}

    def estimate(self, recipe: Recipe, ranks: int) -> Estimate:
        return self.of_step(self.step(recipe, ranks))

    def step(self, recipe: Recipe, ranks: int, like: int | None = None) -> SimulatedStep:
        """Refuses what a run would refuse, but for a batch that the ranks do not divide.

        With `like` it is scaled from the trace of a micro-batch of that size, which gives bounds.
        """
        check_is_recipe(recipe)
        checked(Count, ranks, "ranks")
        workload, machine, layout = self.workload, self.hardware.machine, self.layout(recipe, ranks)
        if recipe.micro_batch == "auto":
            recipe = replace(recipe, micro_batch=self.auto_micro_batch(recipe, ranks), memory_limit_gb=None)
            return self.step(recipe, ranks, like)
        share = -(-workload.batch_size // layout.data_ranks)  # of the fullest rank
        samples = min(share, micro_batch_size(recipe.micro_batch, share, layout.pipeline))
        shapes: Any = workload.lengths.shapes(recipe, samples, share) if workload.lengths else (None, None, 1)
        rows, count, longest = like or samples, -(-share // samples), shapes[0 if like else 1]
        as_traced = replace(recipe, pipeline=Pipeline()) if like and recipe.pipeline.splits_backward else recipe
        traced, fullest = (workload.traced(as_traced, machine, rows, length) for length in (shapes[0], longest))
        workspace = 0 if not self.on_gpu else 2**25 if machine.capability >= (9, 0) else 2**23 + 2**17
        simulation = Simulation(traced, recipe, self._cost_model(recipe, ranks), layout, workspace)
        simulation.attention_share, simulation.scale = shapes[2], samples / rows
        if layout.pipeline == 1:
            return SimulatedStep(simulation, count, samples, fullest=fullest)
        count = recipe.pipeline.padded_count(count)
        plan, received = workload.split(recipe, machine, fullest, (rows, longest), count, layout)
        return SimulatedStep(simulation, count, samples, plan, tuple(n * samples // rows for n in received), fullest)

    def layout(self, recipe: Recipe, ranks: int) -> Layout:
        check_hardware(recipe, self.hardware.machine)
        return Layout.of(recipe, ranks, self.hardware.gpus_per_node)

    def of_step(self, step: SimulatedStep) -> Estimate:
        simulation, cost_model, recipe = step.simulation, step.simulation.cost_model, step.simulation.recipe
        step_ms, spent = self.time_of(step)
        memories = tuple(self._memory(step, stage)[0] for stage in range(simulation.layout.pipeline))
        fullest = max(memories, key=lambda memory: memory.peak_reserved_bytes)
        tokens = simulation.traced.tokens / step.samples * self.workload.batch_size
        ranks, lengths = simulation.layout.ranks, self.workload.lengths
        real_tokens = float(lengths.real.mean()) * self.workload.batch_size if lengths else tokens
        flops = simulation.traced.replay.flops * simulation.layout.sample_ranks / simulation.traced.tokens
        peak_flops = self.hardware.flops(recipe.precision.unit) * (ranks if self.on_gpu else 1)
        causes: dict[Any, float] = {name: spent.get(name, 0.0) for name in ("compute", "memory", "host", "network")}
        notes = [*_uneven(self.workload.batch_size, simulation.layout.data_ranks), *self.notes, *cost_model.notes]
        notes += [*self.workload.notes, *([lengths.describe(recipe)] if lengths else []), *simulation.traced.notes]
        machine = self.hardware.machine
        parts = [part for each in options_of(recipe).values() for part in each.unchecked(recipe, machine, ranks)]
        error = None
        if self.on_gpu and self.mode == "learned":
            weights = simulation.traced.replay.weights.values()
            is_mostly_frozen = sum(each.nbytes * (-1 if each.trainable else 1) for each in weights) > 0
            error = likely_error(recipe, simulation.layout, is_mostly_frozen)
            parts += ["context_parallel, whose published runs use a ring"] * (recipe.context_parallel > 1)
            if not {"lora", "norm", "rotary", "gated_mlp"}.isdisjoint(simulation.traced.fusions):
                parts.append("the fused layers")
            parts += ["grouped matmuls"] * ("experts" in simulation.traced.fusions)
            parts += ["records of differing lengths"] * bool(lengths)
            mean = f"{error.time:.0%} in time and {error.memory:.0%} in memory"
            notes.append(f"Likely error: {mean}, the mean over published runs {error.runs}.")
        if parts:
            notes.append(f"Not checked against measurements: {', '.join(parts)}.")
        return Estimate(
            peak_active_bytes=max(memory.peak_active_bytes for memory in memories),
            peak_reserved_bytes=fullest.peak_reserved_bytes,
            step_time_ms=step_ms,
            verdict=fullest.verdict,
            context_bytes=self.context_bytes(step.layout),
            capacity_bytes=self.capacity_bytes(step.layout),
            breakdown=fullest.breakdown,
            largest_modules=fullest.largest_modules,
            host_bytes=max(memory.host_bytes for memory in memories),
            ranks=memories,
            tokens_per_s=1e3 * real_tokens / step_ms,
            mfu=1e3 * real_tokens * flops / step_ms / peak_flops,
            bound=max(causes, key=causes.__getitem__),
            time_breakdown_ms=causes | spent,
            hardware=self.hardware.name if self.device is None else str(self.hardware.device_name),
            mode=self.mode,
            notes=tuple(notes),
            likely_error={"step_time": error.time, "memory": error.memory} if error else None,
        )

    def auto_micro_batch(self, recipe: Recipe, ranks: int) -> int:
        """What micro_batch=auto takes: the largest that fits, or 1 if none does."""
        layout, limited = self.layout(recipe, ranks), copy.copy(self)
        limited.limit_gb = recipe.memory_limit_gb or self.limit_gb
        most = micro_batch_size(None, -(-self.workload.batch_size // layout.data_ranks), layout.pipeline)

        def excess(size: int) -> float:
            return limited.excess_bytes(self.step(replace(recipe, micro_batch=size, memory_limit_gb=None), ranks))

        size = largest_fitting(excess, most, most) or 1
        return most if size < most and not recipe.allow_resplit and self.workload.coupling() else size

    def time_of(self, step: SimulatedStep) -> tuple[float, dict[str, float]]:
        if step.timed is None:
            step.simulation.cost_model.prepare([step.simulation.traced.trace])
            step.timed = step.time()
        return step.timed

    def excess_bytes(self, step: SimulatedStep, quick: bool = False) -> float:
        """How far the fullest rank is past what fits with the margin. Nothing is timed for it.

        `quick` leaves out the allocator, and so gives a lower bound.
        """
        if self.on_gpu and not quick and self.mode != "measured":  # a candidate will need the same replay
            return max(self._memory(step, n)[1] for n in range(step.layout.pipeline)) - self.room_bytes(step.layout)
        untimed = replace(step, simulation=replace(step.simulation, cost_model=self._curve_model(False)))
        ledgers = (untimed.memory(n, 1 if quick else _STEPS_REPLAYED).ledger for n in range(step.layout.pipeline))
        replays = self.on_gpu and not quick
        peak = max(each.replayed().peak_reserved if replays else each.peak()[0] for each in ledgers)
        return peak - self.room_bytes(step.layout)

    def room_bytes(self, layout: Layout) -> float:
        return (1 - MARGIN) * self.capacity_bytes(layout) - self.context_bytes(layout)

    def with_batch(self, size: int) -> "Estimator":
        """It shares the traces."""
        other = copy.copy(self)
        other.workload = replace(self.workload, batch_size=size)
        return other

    def context_bytes(self, layout: Layout) -> int:
        return _CONTEXT_BYTES + (_NCCL_BYTES if layout.ranks > 1 else 0) if self.on_gpu else 0

    def capacity_bytes(self, layout: Layout) -> int:
        """Of one rank. The ranks on a CPU share its memory."""
        model_parallel_size = 1 if self.on_gpu else layout.ranks
        return round(min(self.hardware.memory_gb / model_parallel_size, self.limit_gb or float("inf")) * 2**30)

    def _memory(self, step: SimulatedStep, stage: int) -> tuple[RankMemory, int]:
        if (key := (stage, self.capacity_bytes(step.layout))) not in step.memories:
            step.memories[key] = self._replay(step, stage)
        return step.memories[key]

    def _replay(self, step: SimulatedStep, stage: int) -> tuple[RankMemory, int]:
        """And what the allocator would reserve if it had room."""
        rank = step.memory(stage, _STEPS_REPLAYED)
        ledger, room = rank.ledger, self.capacity_bytes(step.layout) - self.context_bytes(step.layout)
        active, place = ledger.peak()
        breakdown = dict.fromkeys(ROLES, 0) | ledger.held_at(place, "role")
        reserved = needed = wanted = active
        if self.on_gpu:
            allocator = ledger.replayed()
            needed = wanted = allocator.peak_reserved
            if active <= room < needed and (pressed := ledger.replayed(room)).peak_reserved <= room:
                allocator, needed = pressed, room  # it fits once the allocator gives its cache back
            breakdown["temporaries"] += allocator.peak_active - active  # rounding
            active, reserved = allocator.peak_active, allocator.peak_reserved
        spare = (room - needed) / self.capacity_bytes(step.layout)
        verdict: Verdict = "fits" if spare >= MARGIN else "tight" if spare >= 0 else "does not fit"
        first, last = (number * step.layout.ranks // step.layout.pipeline for number in (stage, stage + 1))
        modules: Counter[str] = Counter()
        layers = set(rank.replay.calls)
        for owner, nbytes in ledger.held_at(place, "owner").items():
            parents = itertools.accumulate(owner.split("."), "{}.{}".format)
            modules[next(filter(layers.__contains__, parents), owner)] += nbytes
        return RankMemory(
            f"{first}-{last - 1}" if last - first > 1 else str(first),
            active,
            reserved,
            rank.host.peak()[0],
            verdict,
            breakdown,
            dict(modules.most_common(_MODULES_LISTED)),
            _history(ledger),
        ), wanted

    def _curve_model(self, tf32: bool) -> CostModel:
        if tf32 not in self._cost_models:
            curve = learned_curve if self.mode == "learned" else roofline_curve
            self._cost_models[tf32] = CostModel(self.hardware, curve, tf32)
            self._cost_models[tf32].is_asynchronous = self.on_gpu
        return self._cost_models[tf32]

    def _cost_model(self, recipe: Recipe, ranks: int) -> CostModel:
        tf32 = recipe.precision.in_tf32
        if self.mode != "measured":
            return self._curve_model(tf32)
        assert self.device
        fusion = Fusion("none") if self.on_gpu else recipe.fusion
        settings = (recipe.precision.without_masters, bool(fusion.cpu_matmul), bool(fusion.cpu_heap))
        if (key := (settings, ranks)) not in self._cost_models:
            scope = functools.partial(_kernels_of, self.device, *settings)
            self._cost_models[key] = MeasuredCostModel(self.hardware, self.device, ranks, tf32, scope, settings)
        return self._cost_models[key]


@contextmanager
def _kernels_of(device: torch.device, precision: Precision, cpu_matmul: bool, cpu_heap: bool) -> Iterator[None]:
    with Patches() as patches:
        dtypes = set_precision(nn.Identity(), precision, device, patches)
        if cpu_matmul:
            speed_up_cpu_matmuls(dtypes.compute, patches)
        if cpu_heap:
            keep_freed_memory(patches)
        with patches.in_scope():
            yield


def _history(ledger: MemoryLedger) -> list[tuple[float, dict[str, int]]]:
    """The last step, thinned to the fullest moment of each stretch."""
    start, origin = ledger.marks[0]
    held = dict.fromkeys(ROLES, 0) | ledger.held_at(start, "role")
    points, total = [(0.0, dict(held))], sum(held.values())
    stretch, most, end = (ledger.marks[-1][1] - origin) / _POINTS, total, 0.0
    for (first, began), (last, ended) in zip(ledger.marks, ledger.marks[1:], strict=False):
        for index, entry in enumerate(ledger.entries[first:last], 1):
            held[entry.role] += entry.nbytes
            total += entry.nbytes
            now = began - origin + (ended - began) * index / (last - first)
            if now > end:
                points.append((now, dict(held)))
                most, end = total, now + stretch
            elif total > most:
                points[-1], most = (now, dict(held)), total
    return points


def _uneven(batch_size: int, replicas: int) -> list[str]:
    share = -(-batch_size // replicas)
    note = (
        f"batch_size is global, and {batch_size} does not divide over {replicas} ranks. This is for the fullest, "
        f"with {share}. To train use batch_size={share * replicas}, "
        f"or {batch_size * replicas} for {batch_size} on each rank."
    )
    return [note] if batch_size % replicas else []
