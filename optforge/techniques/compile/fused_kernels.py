"""What torch.compile makes of a trace: between two matmuls one kernel, whose inner results never reach memory."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from optforge.recipe.options.compile_mode import CompileMode
from optforge.tracing.operator_costs import is_fusable
from optforge.tracing.trace import Event, StepTrace
from optforge.tracing.traced_step import TracedStep


def compiled_step(traced: TracedStep, settings: CompileMode, on_gpu: bool) -> TracedStep:
    trace = traced.trace

    def is_compiled(event: Event) -> bool:
        if event.phase == "update":
            return "compiled_optimizer" in traced.fusions and not on_gpu  # a GPU has a kernel of its own
        if settings.by_block and trace.blocks:
            return event.in_layer and trace.calls[event.call] in trace.blocks
        return event.call < len(trace.calls) - 1

    if not settings.is_on:
        return traced
    replays = settings.makes_graphs and on_gpu
    return replace(traced, trace=_compiled(trace, is_compiled), launches_compiled=not replays, costs={})


def _compiled(trace: StepTrace, is_compiled: Callable[[Event], bool]) -> StepTrace:
    """A new trace. A fused event's `reads` and `made` keep only what its kernel really reads and writes."""
    events = [replace(event, freed=list(event.freed)) for event in trace.events]
    uses: Counter[tuple[str, int]] = Counter()  # products that read the same tensor share its cast
    for event in filter(is_compiled, events):
        if casts := dict(event.op.kwargs).get("float8"):
            operands = [(event.phase, number) for number in event.reads[-2:]]
            event.op = event.op._replace(kwargs=(("float8", casts.compiled([uses[each] for each in operands])),))
            uses.update(operands)
    groups = _grouped(events, is_compiled)
    readers: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        for number in () if event.is_view else event.reads:
            readers[number].append(event)
    freed_at = {number: index for index, event in enumerate(events) for number in event.freed}

    for group in groups:
        first, made = group[0], {number for event in group for number in event.made}
        inputs = {number for event in group if not event.is_view for number in event.reads} - made
        outside = {number: [r for r in readers[number] if r.group != first.group] for number in made}
        gone = {n for n in made if not outside[n] and trace.buffers[n].role not in ("gradients", "optimizer_state")}
        if first.phase == "forward":
            # Like the partitioner, save whichever is smaller: what the backward kernels read, or what it comes from.
            saved = {n for n in made - gone if all(r.phase == "backward" and r.group is not None for r in outside[n])}
            sources = {n for n in inputs if trace.buffers[n].role == "temporaries" and n in freed_at}
            is_random = any("dropout" in event.op.base for event in group)
            if saved and not is_random and _bytes(trace, sources) < _bytes(trace, saved):
                gone |= saved
                until = max(freed_at.get(number, len(events) - 1) for number in saved)
                for number in (n for n in sources if freed_at[n] < until):
                    events[freed_at[number]].freed.remove(number)
                    events[until].freed.append(number)
                    freed_at[number] = until
        for event in group:
            event.made = tuple(number for number in event.made if number not in gone)
            event.reads = tuple(number for number in event.reads if number in inputs)

    _recompute_residuals(trace, events, readers, freed_at)
    kept = {number for number, index in freed_at.items() if events[index].phase != "forward"}
    kept &= {number for event in events if event.phase == "forward" for number in event.made}
    buffers = [replace(b, role="activations") if n in kept else b for n, b in enumerate(trace.buffers)]
    return StepTrace(events, buffers, trace.calls, trace.weights, trace.blocks)


def _recompute_residuals(
    trace: StepTrace, events: list[Event], readers: dict[int, list[Event]], freed_at: dict[int, int]
) -> None:
    """Under autocast, a residual sum inside a block is fp32 and its branch is half as large.

    The partitioner then saves the branch and adds it again in the backward pass. The other addend is saved anyway.
    """
    places = {id(event): index for index, event in enumerate(events)}
    made_in = {number: event for event in trace.events for number in event.made}

    def free(number: int, index: int) -> None:
        events[freed_at[number]].freed.remove(number)
        events[index].freed.append(number)
        freed_at[number] = index

    for event in events:
        if event.phase != "forward" or event.group is None or event.op.base != "add" or not event.made:
            continue
        total = event.made[0]
        addends = [number for number in made_in[total].reads if number in freed_at]
        if len(addends) != 2 or total not in freed_at or events[freed_at[total]].phase != "backward":
            continue
        branch, stream = sorted(addends, key=lambda number: trace.buffers[number].nbytes)
        in_forward = [reader for reader in readers[total] if reader.phase == "forward"]
        stays_in_block = all(reader.call == event.call and reader.group is not None for reader in readers[total])
        is_smaller = trace.buffers[branch].nbytes < trace.buffers[total].nbytes
        if in_forward and stays_in_block and is_smaller and freed_at[branch] < freed_at[total] <= freed_at[stream]:
            free(branch, freed_at[total])
            free(total, places[id(in_forward[-1])])


def _grouped(events: list[Event], is_compiled: Callable[[Event], bool]) -> list[list[Event]]:
    def key(event: Event) -> tuple[bool, str, int]:
        return is_compiled(event) and (event.is_view or is_fusable(event.op)), event.phase, event.call

    groups = [list(run) for (fuses, *_), run in itertools.groupby(events, key) if fuses]
    for number, group in enumerate(groups):
        for event in group:
            event.group = number
    return groups


def _bytes(trace: StepTrace, numbers: set[int]) -> int:
    return sum(trace.buffers[number].nbytes for number in numbers)
