"""How long the events of a trace take, on the device and on the host that launches them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from optforge.recipe.hardware import Hardware
from optforge.tracing.curves import Curve, collective_ms
from optforge.tracing.operator_costs import Work, work_of
from optforge.tracing.operators import Op
from optforge.tracing.trace import Event, StepTrace

VIEW_SHARE = 0.3  # of the host's time for an operator that launches a kernel


class Cost(NamedTuple):
    compute_ms: float = 0.0  # of the kernels that arithmetic bounds
    memory_ms: float = 0.0
    host_ms: float = 0.0
    launches: float = 0.0
    network_ms: float = 0.0  # of collectives that the next operator waits for

    @property
    def device_ms(self) -> float:
        return self.compute_ms + self.memory_ms

    def times(self, factor: float) -> "Cost":
        return Cost(*(factor * part for part in self))


def summed(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class CostModel:
    """By a curve for each kind of operator."""

    # For one operator in eager mode, with its share of Python and autograd. From a published step that the host bounds.
    host_ms = 0.0165
    is_asynchronous = True  # and beside its collectives

    def __init__(self, hardware: Hardware, curve_of: Callable[[str, Hardware], Curve], tf32: bool) -> None:
        self.hardware, self.curve_of, self.tf32 = hardware, curve_of, tf32
        self.notes: list[str] = []
        self._costs: dict[Op, Cost] = {}
        self.of_work = functools.cache(self._of_work)

    def prepare(self, traces: Iterable[StepTrace]) -> None:
        """Called with the traces that `cost` will be asked about."""

    def cost(self, events: Sequence[Event], trace: StepTrace) -> Cost:
        costs = [Cost()]
        for group, members in itertools.groupby(events, lambda event: event.group):
            run = list(members)
            costs += map(self._eager, run) if group is None else [self._fused(run, trace)]
        return summed(costs)

    def collective_ms(self, kind: str, nbytes: float, ranks: int, stride: int = 1) -> float:
        return collective_ms(kind, nbytes, ranks, self.hardware, stride)

    def of_operator(self, op: Op) -> Cost:
        return self.of_work(work_of(op, self.tf32))

    def _of_work(self, work: Work) -> Cost:
        if not work.launches:
            return Cost(host_ms=VIEW_SHARE * self.host_ms)
        curve = self.curve_of(work.kind, self.hardware)
        (compute, memory), total = curve.parts_ms(work, self.hardware), curve.total_ms(work, self.hardware)
        by_compute = work.is_arithmetic and compute > memory
        casts = self.of_work(Work("pointwise", "fp32", 0, work.cast_bytes)).memory_ms if work.cast_bytes else 0
        compute, memory = (total, casts) if by_compute else (0, total + casts)
        return Cost(compute, memory, self.host_ms * work.launches, work.launches)

    def _eager(self, event: Event) -> Cost:
        if event.is_view:
            return Cost(host_ms=VIEW_SHARE * self.host_ms)
        if (cost := self._costs.get(event.op)) is None:
            cost = self._costs[event.op] = self.of_operator(event.op)
        return cost

    def _fused(self, events: list[Event], trace: StepTrace) -> Cost:
        kernels = [event for event in events if not event.is_view]
        if not kernels:
            return Cost()
        # A kernel may read a small part of a large buffer, and then the operators' own traffic is the lesser.
        apart = sum(work_of(event.op).nbytes for event in kernels)
        touched = {number for event in kernels for number in (*event.reads, *event.made)}
        return self.of_fused(kernels, min(apart, sum(trace.buffers[number].nbytes for number in touched)), apart)

    def of_fused(self, kernels: list[Event], nbytes: float, apart: float) -> Cost:
        reduces = any(work_of(event.op).kind not in ("pointwise", "strided", "cast", "none") for event in kernels)
        return self.of_work(Work("reduction" if reduces else "pointwise", "fp32", 0, nbytes, launches=1 + reduces))
