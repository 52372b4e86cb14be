"""From a workload and a recipe to an estimate."""

import copy
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.analysis.estimate.coupling import coupling_in
from optforge.analysis.estimate.fitting import largest_fitting
from optforge.analysis.estimate.rank import Setting
from optforge.analysis.estimate.result import ROLES, Estimate, RankMemory, Verdict
from optforge.analysis.estimate.schedule import Step
from optforge.analysis.estimate.tracing import Workload
from optforge.backends.pipeline.schedules import padded_count
from optforge.cost.curves import learned_curve, roofline_curve, source_of_curves
from optforge.cost.ledger import Ledger
from optforge.cost.measured import MeasuredPace
from optforge.cost.operators import Op
from optforge.cost.pace import Pace
from optforge.cost.work import scratch_on_gpu, scratch_when_widened
from optforge.errors import RecipeError
from optforge.recipe.hardware import Hardware, read_hardware, unit_of
from optforge.recipe.recipe import Fusion, Recipe
from optforge.recipe.rules import check_hardware, check_ranks
from optforge.recipe.schema import option_error
from optforge.runtime.devices import pick_device
from optforge.runtime.hardware import local_hardware
from optforge.training.pieces import micro_batch_size
from optforge.transforms.cpu_heap import keep_freed_memory
from optforge.transforms.cpu_matmul import scratch_of_onednn, speed_up_cpu_matmuls
from optforge.transforms.patches import Patches
from optforge.transforms.precision import compute_dtype, set_precision

MODES = ("learned", "roofline", "measured")
MARGIN = 0.05  # of the memory; what needs more than the rest is "tight"
_CONTEXT_BYTES, _NCCL_BYTES = 3 * 2**28, 2**30
_STEPS_REPLAYED = 3  # the first creates the optimizer's state, and the allocator has settled by the last
_MODULES_LISTED, _POINTS = 8, 600


def estimate(
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], tuple[Any, Any]],
    recipe: Recipe,
    *,
    optimizer: Callable[..., torch.optim.Optimizer],
    loss_fn: Callable[[Any, Any], Any] | None = None,
    hardware: Any = "local",
    ranks: int = 1,
    mode: str = "learned",
    device: str | torch.device | None = None,
    blocks: Any = None,
    count_fn: Any = None,
    split_fn: Any = None,
) -> Estimate:
    """Predict one training step without running it. docs/estimate.md describes the arguments."""
    options = {"loss_fn": loss_fn, "blocks": blocks, "count_fn": count_fn, "split_fn": split_fn}
    workload = Workload.of(make_model, make_batch, optimizer, **options)
    return Estimator(workload, hardware, mode, device).estimate(recipe, ranks)


class Estimator:
    """For one workload on one kind of device."""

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
            self.notes.append(
                "A CPU has no learned timings, so its operators were timed here (estimate.mode=measured)."
            )
        elif mode == "learned" and (source := source_of_curves(self.hardware)) != self.hardware.name:
            self.notes.append(f"There are no timings of this GPU. Those of the {source} are scaled by its ceilings.")
        self._paces: dict[Any, Pace] = {}

    def estimate(self, recipe: Recipe, ranks: int) -> Estimate:
        return self.of_step(self.step(recipe, ranks))

    def step(self, recipe: Recipe, ranks: int) -> Step:
        """Refuses what a run would refuse, but for a batch that the ranks do not divide."""
        if not isinstance(recipe, Recipe):
            raise RecipeError(f"recipe is a {type(recipe).__name__}. Make one with load_recipe or Recipe.from_config.")
        if type(ranks) is not int or ranks < 1:
            raise RecipeError(f"ranks must be a whole number of 1 or more, not {ranks!r}.")
        workload, machine, depth = self.workload, self.hardware.machine, recipe.pipeline.depth
        check_hardware(recipe, machine)
        check_ranks(recipe, ranks)
        if recipe.micro_batch == "auto":
            return self.step(
                replace(recipe, micro_batch=self.auto_micro_batch(recipe, ranks), memory_limit_gb=None), ranks
            )
        replicas = ranks // depth
        share = -(-workload.batch_size // replicas)  # of the fullest rank
        samples = min(share, micro_batch_size(recipe.micro_batch, share, depth))
        traced, count = workload.traced(recipe, machine, samples), -(-share // samples)
        scratch = scratch_on_gpu if self.on_gpu else functools.partial(_scratch_on_cpu, traced.fusions)
        workspace = 0 if not self.on_gpu else 2**25 if machine.capability >= (9, 0) else 2**23 + 2**17
        setting = Setting(traced, recipe, self._pace(recipe, ranks), replicas, scratch, workspace)
        if depth == 1:
            return Step(setting, count, samples)
        count = padded_count(recipe.pipeline, count)
        shards = 1 if recipe.sharding.name == "ddp" else replicas
        plan, received = workload.split(recipe, machine, samples, count, shards)
        return Step(setting, count, samples, plan, tuple(received))

    def of_step(self, step: Step) -> Estimate:
        setting, pace, recipe = step.setting, step.setting.pace, step.setting.recipe
        step_ms, spent = self.time_of(step)
        memories = tuple(self._memory(step, stage) for stage in range(recipe.pipeline.depth))
        fullest = max(memories, key=lambda memory: memory.peak_reserved_bytes)
        tokens = setting.traced.tokens / step.samples * self.workload.batch_size
        ranks = setting.replicas * recipe.pipeline.depth
        peak_flops = self.hardware.flops(unit_of(recipe.precision.name)) * (ranks if self.on_gpu else 1)
        causes: dict[Any, float] = {name: spent.get(name, 0.0) for name in ("compute", "memory", "host", "network")}
        notes = [*_uneven(self.workload.batch_size, setting.replicas), *self.notes, *pace.notes]
        notes += setting.traced.branches
        return Estimate(
            peak_active_bytes=max(memory.peak_active_bytes for memory in memories),
            peak_reserved_bytes=fullest.peak_reserved_bytes,
            step_time_ms=step_ms,
            verdict=fullest.verdict,
            context_bytes=self.context_bytes(step),
            capacity_bytes=self.capacity_bytes(step),
            breakdown=fullest.breakdown,
            largest_modules=fullest.largest_modules,
            host_bytes=max(memory.host_bytes for memory in memories),
            ranks=memories,
            tokens_per_s=1e3 * tokens / step_ms,
            mfu=1e3 * tokens * setting.traced.flops / setting.traced.tokens / step_ms / peak_flops,
            bound=max(causes, key=causes.__getitem__),
            time_breakdown_ms=causes | spent,
            hardware=self.hardware.name if self.device is None else str(self.hardware.device_name),
            mode=self.mode,
            notes=(*notes, *_unchecked(recipe, ranks, self.on_gpu)),
        )

    def auto_micro_batch(self, recipe: Recipe, ranks: int) -> int:
        """What micro_batch=auto takes: the largest that fits, or 1 if none does."""
        depth, limited = recipe.pipeline.depth, copy.copy(self)
        limited.limit_gb = recipe.memory_limit_gb or self.limit_gb
        most = micro_batch_size(None, -(-self.workload.batch_size // (ranks // depth)), depth)

        def excess(size: int) -> float:
            return limited.excess_bytes(self.step(replace(recipe, micro_batch=size, memory_limit_gb=None), ranks))

        size = largest_fitting(excess, most, most) or 1
        return most if size < most and not recipe.allow_resplit and coupling_in(self.workload) else size

    def time_of(self, step: Step) -> tuple[float, dict[str, float]]:
        step.setting.pace.prepare([step.setting.traced.tape])
        return step.time()

    def excess_bytes(self, step: Step, quick: bool = False) -> float:
        """How far the fullest rank is past what fits with the margin. Nothing is timed for it.

        `quick` leaves out the allocator, and so gives a lower bound.
        """
        untimed = replace(step, setting=replace(step.setting, pace=self._curve_pace(False)))
        ledgers = (untimed.memory(n, 1 if quick else _STEPS_REPLAYED).ledger for n in range(step.pipeline.depth))
        replays = self.on_gpu and not quick
        peak = max(each.replayed().peak_reserved if replays else each.peak()[0] for each in ledgers)
        return peak - self.room_bytes(step)

    def room_bytes(self, step: Step) -> float:
        return (1 - MARGIN) * self.capacity_bytes(step) - self.context_bytes(step)

    def with_batch(self, size: int) -> "Estimator":
        """It shares the traces."""
        other = copy.copy(self)
        other.workload = replace(self.workload, batch_size=size)
        return other

    def context_bytes(self, step: Step) -> int:
        return self.on_gpu * (_CONTEXT_BYTES + _NCCL_BYTES * (step.setting.replicas * step.pipeline.depth > 1))

    def capacity_bytes(self, step: Step) -> int:
        """Of one rank. The ranks on a CPU share its memory."""
        sharers = 1 if self.on_gpu else step.setting.replicas * step.pipeline.depth
        return round(min(self.hardware.memory_gb / sharers, self.limit_gb or float("inf")) * 2**30)

    def _memory(self, step: Step, stage: int) -> RankMemory:
        rank = step.memory(stage, _STEPS_REPLAYED)
        ledger, room = rank.ledger, self.capacity_bytes(step) - self.context_bytes(step)
        active, place = ledger.peak()
        breakdown = dict.fromkeys(ROLES, 0) | ledger.held_at(place, "role")
        reserved = needed = active
        if self.on_gpu:
            allocator = ledger.replayed()
            needed = allocator.peak_reserved
            if active <= room < needed and (pressed := ledger.replayed(room)).peak_reserved <= room:
                allocator, needed = pressed, room  # it fits once the allocator gives its cache back
            breakdown["temporaries"] += allocator.peak_active - active  # rounding
            active, reserved = allocator.peak_active, allocator.peak_reserved
        spare = (room - needed) / self.capacity_bytes(step)
        verdict: Verdict = "fits" if spare >= MARGIN else "tight" if spare >= 0 else "does not fit"
        first, last = stage * step.setting.replicas, (stage + 1) * step.setting.replicas - 1
        modules: Counter[str] = Counter()
        layers = re.compile("|".join(rf"{re.escape(name)}(?=\.|$)" for name in rank.tape.calls))
        for owner, nbytes in ledger.held_at(place, "owner").items():
            modules[found[0] if (found := layers.match(owner)) else owner] += nbytes
        return RankMemory(
            str(first) if first == last else f"{first}-{last}",
            active,
            reserved,
            rank.host.peak()[0],
            verdict,
            breakdown,
            dict(modules.most_common(_MODULES_LISTED)),
            _history(ledger),
        )

    def _curve_pace(self, tf32: bool) -> Pace:
        if tf32 not in self._paces:
            self._paces[tf32] = Pace(self.hardware, learned_curve if self.mode == "learned" else roofline_curve, tf32)
            self._paces[tf32].runs_beside_host = self.on_gpu
        return self._paces[tf32]

    def _pace(self, recipe: Recipe, ranks: int) -> Pace:
        tf32 = recipe.precision.name == "tf32"
        if self.mode != "measured":
            return self._curve_pace(tf32)
        assert self.device
        fusion = Fusion("none") if self.on_gpu else recipe.fusion
        settings = (recipe.precision.name[:4], bool(fusion.cpu_matmul), bool(fusion.cpu_heap))
        if (key := (settings, ranks)) not in self._paces:
            scope = functools.partial(_kernels_of, self.device, *settings)
            self._paces[key] = MeasuredPace(self.hardware, self.device, ranks, tf32, scope, settings)
        return self._paces[key]


def _scratch_on_cpu(fusions: list[str], op: Op) -> int:
    widened = scratch_when_widened(op) if "widened_matmul" in fusions else 0
    return widened + (scratch_of_onednn(op) if "onednn_matmul" in fusions else 0)


@contextmanager
def _kernels_of(device: torch.device, precision: str, cpu_matmul: bool, cpu_heap: bool) -> Iterator[None]:
    with Patches() as patches:
        set_precision(nn.Identity(), precision, device, patches)
        if cpu_matmul:
            speed_up_cpu_matmuls(compute_dtype(precision), patches)
        if cpu_heap:
            keep_freed_memory(patches)
        with patches.in_scope():
            yield


def _history(ledger: Ledger) -> list[tuple[float, dict[str, int]]]:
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


def _unchecked(recipe: Recipe, ranks: int, on_gpu: bool) -> list[str]:
    parts = {
        "compile": recipe.compile_mode.name != "none",
        "CUDA graphs": recipe.cuda_graphs.name != "none",
        "DeepSpeed": recipe.sharding.name.startswith("zero"),
        "offload": recipe.sharding.name.endswith("offload"),
        "a pipeline on GPUs": recipe.pipeline.name != "none" and on_gpu,
        "DDP on GPUs": recipe.sharding.name == "ddp" and on_gpu and ranks > 1,
        "gradient compression": recipe.sharding.compression != "none",
        "attention.kernel, for which torch's own kernel stands in": bool(recipe.attention.kernel),
    }
    names = [name for name, used in parts.items() if used]
    return [f"Not checked against measurements: {', '.join(names)}."] if names else []
