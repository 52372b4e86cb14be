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

_HOST_SHARE_OF_A_VIEW = 0.3  # of the host's time for an operator that launches a kernel
_KINDS_WITHOUT_REDUCTION = ("pointwise", "strided", "cast", "none")


class Cost(NamedTuple):
    """What some operators cost. timelines.py works out how far the parts overlap."""

    compute_ms: float = 0.0  # of the kernels that arithmetic bounds
    memory_ms: float = 0.0  # of the kernels that memory traffic bounds
    host_ms: float = 0.0
    launches: float = 0.0
    network_ms: float = 0.0  # of collectives that the next operator waits for

    @property
    def device_ms(self) -> float:
        """The time of all kernels."""
        return self.compute_ms + self.memory_ms

    def times(self, factor: float) -> "Cost":
        """Multiplies every part by `factor`."""
        return Cost(*(factor * part for part in self))


def summed(costs: Iterable[Cost]) -> Cost:
    """Adds costs up, part by part."""
    return Cost(*map(sum, zip(*costs, strict=True)))


class CostModel:
    """Gives the time of operators and collectives on one kind of device, from a curve for each kind of operator.

    Attributes:
        hardware: The device.
        curve_of: Gives the curve for a `Work.kind` on that device.
        tf32: Whether fp32 matmuls and convolutions run in TF32.
        notes: Sentences for the user on what could not be timed.
        host_ms: The host's time for one eager operator, with its share of Python and autograd.
        is_asynchronous: Whether the device works beside its host and its collectives, as a GPU does.
    """

    host_ms = 0.0165  # from a published step that the host bounds
    is_asynchronous = True

    def __init__(self, hardware: Hardware, curve_of: Callable[[str, Hardware], Curve], tf32: bool) -> None:
        self.hardware = hardware
        self.curve_of = curve_of
        self.tf32 = tf32
        self.notes: list[str] = []
        self._operator_costs: dict[Op, Cost] = {}
        self.of_work = functools.cache(self._of_work)

    def prepare(self, traces: Iterable[StepTrace]) -> None:
        """Is called with the traces that `cost` will be asked about, so that a subclass can time their operators."""

    def cost(self, events: Sequence[Event], trace: StepTrace) -> Cost:
        """Returns the cost of consecutive events of `trace`. Those of one compiled group count as one kernel."""
        costs = [Cost()]
        for group, members in itertools.groupby(events, lambda event: event.group):
            if group is None:
                costs += map(self._of_eager_event, members)
            else:
                costs.append(self._of_compiled_group(members, trace))
        return summed(costs)

    def collective_ms(self, kind: str, nbytes: float, ranks: int, stride: int = 1) -> float:
        """Returns the time of a collective. `curves.collective_ms` explains the arguments."""
        return collective_ms(kind, nbytes, ranks, self.hardware, stride)

    def of_operator(self, op: Op) -> Cost:
        """Returns the cost of one operator in eager mode."""
        return self.of_work(work_of(op, self.tf32))

    def of_fused(self, kernels: list[Event], nbytes: float, unfused_bytes: float) -> Cost:
        """Returns the cost of events that are compiled into one kernel, which moves `nbytes` for `unfused_bytes`."""
        if all(work_of(event.op).kind in _KINDS_WITHOUT_REDUCTION for event in kernels):
            return self.of_work(Work("pointwise", "fp32", 0, nbytes))
        return self.of_work(Work("reduction", "fp32", 0, nbytes, launches=2))

    def _of_work(self, work: Work) -> Cost:
        if not work.launches:
            return Cost(host_ms=_HOST_SHARE_OF_A_VIEW * self.host_ms)
        curve = self.curve_of(work.kind, self.hardware)
        kernel_ms = curve.total_ms(work, self.hardware)
        casts_ms = 0.0
        if work.cast_bytes:
            casts_ms = self.of_work(Work("pointwise", "fp32", 0, work.cast_bytes)).memory_ms
        host_ms = self.host_ms * work.launches

        # All of a kernel's time is booked under the ceiling that bounds it.
        arithmetic_ms, traffic_ms = curve.parts_ms(work, self.hardware)
        if work.is_arithmetic and arithmetic_ms > traffic_ms:
            return Cost(compute_ms=kernel_ms, memory_ms=casts_ms, host_ms=host_ms, launches=work.launches)
        return Cost(memory_ms=kernel_ms + casts_ms, host_ms=host_ms, launches=work.launches)

    def _of_eager_event(self, event: Event) -> Cost:
        if event.is_view:
            return Cost(host_ms=_HOST_SHARE_OF_A_VIEW * self.host_ms)
        cost = self._operator_costs.get(event.op)
        if cost is None:
            cost = self.of_operator(event.op)
            self._operator_costs[event.op] = cost
        return cost

    def _of_compiled_group(self, events: Iterable[Event], trace: StepTrace) -> Cost:
        kernels = [event for event in events if not event.is_view]
        if not kernels:
            return Cost()
        touched = {number for event in kernels for number in (*event.reads, *event.made)}
        touched_bytes = sum(trace.buffers[number].nbytes for number in touched)
        unfused_bytes = sum(work_of(event.op).nbytes for event in kernels)
        # A kernel may read a small part of a large buffer, and then the operators' own traffic is the lesser.
        return self.of_fused(kernels, min(unfused_bytes, touched_bytes), unfused_bytes)
