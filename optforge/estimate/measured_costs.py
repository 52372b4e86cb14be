"""Times each distinct operator on this machine's device, and remembers it."""

import functools
import json
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optforge.recipe.hardware import Hardware
from optforge.runtime import private
from optforge.runtime.cache import cached
from optforge.runtime.clock import time_ms
from optforge.runtime.devices import device_name, usable_cores
from optforge.runtime.launcher import launch
from optforge.runtime.world import World
from optforge.tracing.cost_model import Cost, CostModel
from optforge.tracing.curves import learned_curve
from optforge.tracing.operator_costs import work_of
from optforge.tracing.operators import Op, Spec, thawed
from optforge.tracing.trace import Event, StepTrace

Scope = Callable[[], AbstractContextManager[Any]]
_BUDGET_S, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.5, 3, 12  # the first round warms up
_LIST_BYTES = 2**28  # of a foreach operator only this much is timed, so that the model need not fit
_MESSAGES = (2**12, 2**23)
_HOST = "host"


class MeasuredCostModel(CostModel):
    def __init__(
        self, hardware: Hardware, device: torch.device, ranks: int, tf32: bool, scope: Scope, settings: object
    ) -> None:
        """`scope` puts the recipe's kernels in place, and `settings` tells one scope from another."""
        super().__init__(hardware, learned_curve, tf32)
        self.device, self.scope = device, scope
        self.is_asynchronous = device.type == "cuda"
        self.ranks = 1 if self.is_asynchronous else ranks  # that share the CPU, and so are timed together
        key = ("operators", device_name(device), usable_cores(), torch.get_num_threads(), torch.__version__)
        self._file = cached((*key, self.ranks, settings), lambda _: None) / "times.json"
        self._times: dict[str, Any] = json.loads(self._file.read_text()) if self._file.exists() else {}

    def prepare(self, traces: Iterable[StepTrace]) -> None:
        ops = {event.op for trace in traces for event in trace.events if not event.is_view}
        named = {repr(op): op for op in ops if work_of(op).launches}
        missing = {name: named[name] for name in sorted(named) if name not in self._times}
        if missing or _HOST not in self._times:
            arguments = missing, self.device, self.scope, _HOST not in self._times, self.ranks == 1
            self._times |= launch(self.ranks, _time_all, *arguments)[0] if self.ranks > 1 else _time_all(*arguments)
            draft = self._file.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(self._times))
            draft.replace(self._file)
        self.host_ms = self._times[_HOST]
        if failed := sorted({op.base for name, op in named.items() if self._times[name] is None}):
            self.notes = [f"These could not be timed alone, and have their learned times: {', '.join(failed)}."]

    def of_operator(self, op: Op) -> Cost:
        learned, ms = super().of_operator(op), self._times.get(repr(op))
        if ms is None:
            return learned
        by_compute = learned.compute_ms > 0
        return learned._replace(compute_ms=ms if by_compute else 0, memory_ms=0 if by_compute else ms)

    def of_fused(self, kernels: list[Event], nbytes: float, apart: float) -> Cost:
        if self.is_asynchronous:
            return super().of_fused(kernels, nbytes, apart)
        times = [self._eager(event).device_ms for event in kernels]  # on a CPU the arithmetic stays
        return Cost(0, max(*times, sum(times) * nbytes / (apart or 1)), self.host_ms, 1)

    def collective_ms(self, kind: str, nbytes: float, ranks: int, stride: int = 1) -> float:
        if self.is_asynchronous or ranks == 1:
            return super().collective_ms(kind, nbytes, ranks, stride)
        (small, large), (start, end) = _MESSAGES, self._times["all_gather" if kind in ("send", "all_to_all") else kind]
        return start + max(0, end - start) * nbytes / (large - small)


def _time_all(ops: dict[str, Op], device: torch.device, scope: Scope, machine: bool, alone: bool) -> dict[str, Any]:
    world = World(device, alone=alone)
    laps: dict[str, list[float]] = {name: [] for name in ops}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), scope():
        # In turn, as in a step: an operator that repeats at once finds its code and its operands in the caches.
        started = time.monotonic()
        for done in range(1, _MOST_ROUNDS + 1):
            for name, op in ops.items():
                world.exchange(0)
                with suppress(RuntimeError, IndexError, NotImplementedError):  # only its forward can make its inputs
                    laps[name].append(_time_operator(op, device))
            if done >= _FEWEST_ROUNDS and world.broadcast(time.monotonic() - started > _BUDGET_S):
                break
        times: dict[str, Any] = {name: statistics.median(ms[1:]) if ms[1:] else None for name, ms in laps.items()}
        if machine:
            times |= {_HOST: _host_ms(device), **(_collectives(world) if world.size > 1 else {})}
    return times


def _time_operator(op: Op, device: torch.device) -> float:
    def make(spec: Spec) -> Tensor:
        values = torch.zeros(spec.span, dtype=spec.dtype, device=device)  # zero is a valid index
        if spec.dtype.is_floating_point:  # a GPU runs faster on equal values; on a CPU a serial draw idles the threads
            values = values.uniform_(0.1, 1) if device.type == "cuda" else values.fill_(0.5)
        return values.as_strided(*spec[:2])

    args, share = op.args, 1.0
    if work_of(op).kind == "foreach" and work_of(op).nbytes > _LIST_BYTES:
        count = len(args[0])
        step = min(count, math.ceil(work_of(op).nbytes / _LIST_BYTES)) | 1  # odd, as weights and biases alternate
        args = tuple(arg[::step] if isinstance(arg, tuple) and len(arg) == count else arg for arg in args)
        share = sum(spec.numel for spec in args[0]) / sum(spec.numel for spec in op.args[0])
    kwargs = {name: device if name == "device" else thawed(value, make) for name, value in op.kwargs}
    arguments = thawed(args, make)
    if device.type == "cuda":
        _as_on_cuda(op, arguments, kwargs)
        torch.ones(2**27, device=device).neg_().neg_()  # keeps the GPU busy until it is queued, so no launch is timed
    return time_ms(lambda: op.operator(*arguments, **kwargs), device, 1)[0] / share


def _as_on_cuda(op: Op, arguments: list[Any], kwargs: dict[str, Any]) -> None:
    """Replaces what a backward kernel takes from its forward kernel, which differs from the traced stand-in."""
    if op.base == "native_layer_norm_backward":
        arguments[3:5] = (statistic.float() for statistic in arguments[3:5])
    if op.base.startswith("_scaled_dot_product") and op.base.endswith("backward"):
        named = private.named_arguments(op.operator, arguments, kwargs)
        parts = [named[name] for name in ("query", "key", "value")]
        parts += [] if "flash" in op.base else [named["attn_bias"], True]
        forward = getattr(torch.ops.aten, op.base.removesuffix("_backward"))
        result = forward(*parts, named["dropout_p"], named.get("is_causal", False))
        seed, offset = result[2:4] if "efficient" in op.base else result[6:8]
        real = {"out": result[0], "logsumexp": result[1], "philox_seed": seed, "philox_offset": offset}
        real |= {} if "efficient" in op.base else {"cum_seq_q": result[2], "cum_seq_k": result[3]}
        arguments[:] = [real.get(name, value) for name, value in zip(named, arguments, strict=False)]


def _host_ms(device: torch.device) -> float:
    """From layers so small that only the host counts. Each costs about as much as eight operators."""
    layers = 32
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(8, 8), nn.ReLU()))).to(device)
    inputs = torch.ones(4, 8, device=device)
    return statistics.median(time_ms(lambda: model(inputs).sum().backward(), device, 15)) / (8 * layers)


def _collectives(world: World) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for size in _MESSAGES:
        part = torch.ones(size // 4 // world.size)
        whole = part.repeat(world.size)
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": functools.partial(dist.all_reduce, whole),
            "all_gather": functools.partial(dist.all_gather_into_tensor, whole, part),
            "reduce_scatter": functools.partial(dist.reduce_scatter_tensor, part, whole),
        }
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older versions lack the new names
            for kind, call in calls.items():
                found.setdefault(kind, []).append(statistics.mean(time_ms(call, world.device, 21)[1:]))
    return found
