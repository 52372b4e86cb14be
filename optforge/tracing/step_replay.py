"""A step of the whole model as a rank plays it, from a trace that may have left out repeated blocks."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from optforge.tracing.operator_costs import model_flops
from optforge.tracing.operators import Op
from optforge.tracing.repeats import Repeats
from optforge.tracing.trace import Event, Phase, Role, StepTrace, Weight


class Segment(NamedTuple):
    call: int  # of the whole model
    index: int  # type: ignore[assignment]  # among the trace's segments of that phase
    shift: int
    is_copy: bool  # whose peak lies between those of its neighbours


class Move(NamedTuple):
    kind: Literal["take", "give", "borrow", "finish"]
    key: int
    step: int = 0  # by which the key grows with the shift
    nbytes: int = 0
    role: Role = "temporaries"
    weight: str = ""


class StepReplay:
    """Owns the names and the order of the whole model, and what each segment does to memory."""

    def __init__(self, trace: StepTrace, repeats: Repeats, scratch: Callable[[Op], int]) -> None:
        self.trace, self.repeats, self.scratch = trace, repeats, scratch
        self.order = repeats.order(trace.calls)
        self.calls = [repeats.shifted(trace.calls[call], shift) for call, shift in self.order]
        self.weights: dict[str, Weight] = repeats.spread(trace.weights)
        self.blocks = {
            repeats.shifted(block, shift): [repeats.shifted(name, shift) for name in names]
            for block, names in trace.blocks.items()
            for shift in repeats.shifts_of(block)
        }
        self._moves: dict[tuple[Phase, int, bool], list[Move]] = {}

    @functools.cached_property
    def segments(self) -> dict[Phase, list[Segment]]:
        places = defaultdict(list)
        for place, (call, shift) in enumerate(self.order):
            places[call].append((place, shift))
        found: dict[Phase, list[Segment]] = {}
        for phase in ("forward", "backward"):
            runs = enumerate(self.trace.segments[phase])
            found[phase] = [Segment(p, n, s, len(places[call]) > 1) for n, (call, _) in runs for p, s in places[call]]
            if self.repeats.stretches:
                found[phase].sort(key=lambda each: each.call, reverse=phase == "backward")  # type: ignore[index]
        return found

    @functools.cached_property
    def saved_bytes(self) -> list[int]:
        return [self.trace.saved_bytes[call] for call, _ in self.order]

    @functools.cached_property
    def flops(self) -> float:
        return self._flops(lambda op: True)

    @functools.cached_property
    def matmul_flops(self) -> float:
        """Of products with a weight, which every attention kernel leaves as they are."""
        return self._flops(lambda op: op.base in ("mm", "addmm"))

    def _flops(self, counts: Callable[[Op], bool]) -> float:
        copies = Counter(call for call, _ in self.order)
        events = (e for e in self.trace.events if not (e.is_view or e.recomputed or e.phase == "update"))
        return sum(model_flops(event.op) * copies[event.call] for event in events if counts(event.op))

    def bytes_by_weight(self, role: Role) -> dict[str, int]:
        return self._by_role[role]

    @functools.cached_property
    def _by_role(self) -> dict[Role, dict[str, int]]:
        found: dict[Role, Counter[str]] = defaultdict(Counter)
        for buffer in self.trace.buffers:
            if buffer.weight and buffer.role != "temporaries":
                found[buffer.role][buffer.weight] += buffer.nbytes
        return defaultdict(dict, {role: self.repeats.spread(each) for role, each in found.items()})

    def moves(self, phase: Phase, index: int, in_detail: bool) -> list[Move]:
        """Without detail, only of what outlasts the segment."""
        if (phase, index, in_detail) not in self._moves:
            moves = [move for event in self.trace.segments[phase][index][1] for move in self._moves_of(event)]
            passing = {m.key for m in moves if m.kind == "take"} & {m.key for m in moves if m.kind == "give"}
            self._moves[phase, index, True] = moves
            self._moves[phase, index, False] = [m for m in moves if m.kind != "borrow" and m.key not in passing]
        return self._moves[phase, index, in_detail]

    @functools.cached_property
    def update(self) -> list[tuple[Event, float]]:
        """The optimizer's operators, each with how many times as much work the whole model has for it."""
        buffers, found, times = self.trace.buffers, [], 1.0
        for event in (event for _, events in self.trace.segments["update"] for event in events):
            if sizes := [(buffers[n].nbytes or 1, str(buffers[n].weight)) for n in event.reads if buffers[n].weight]:
                times = sum(size * self._copies[name] for size, name in sizes) / sum(size for size, _ in sizes)
            found.append((event, times))
        return found

    @functools.cached_property
    def update_moves(self) -> list[Move]:
        """What an operator makes for one weight alone is gone before the next weight's turn, unless it is state."""
        buffers, repeats = self.trace.buffers, self.repeats
        takes: dict[int, list[Move]] = {}
        runs: list[list[Move]] = [[]]  # within which the blocks go in turn
        for event, _ in self.update:
            is_joint = len({buffers[number].weight for number in event.reads} - {None}) > 1
            for number in event.made:
                nbytes, role, name = buffers[number].nbytes, buffers[number].role, buffers[number].weight or ""
                shifts = repeats.shifts_of(name)[: None if is_joint or role == "optimizer_state" else 1]
                keys = ((number + shift * len(buffers), repeats.shifted(name, shift)) for shift in shifts)
                takes[number] = [Move("take", key, 0, nbytes, role, weight) for key, weight in keys]
            made = [move for number in event.made for move in takes[number]]
            freed = [move._replace(kind="give") for number in event.freed for move in takes.get(number, ())]
            if is_joint or freed:
                runs += [made, freed, []]
            else:
                runs[-1] += made
        return [move for run in runs for move in repeats.by_block(run, lambda move: move.weight)]

    def is_regular(self) -> bool:
        """Whether each middle unit runs as its neighbours do, and only they use its results."""
        trace = self.trace
        if not self.repeats.stretches:
            return True
        calls = [[call for call, _ in trace.segments[phase]] for phase in ("forward", "backward")]  # type: ignore[index]
        numbers = [self.repeats.number_in(name) for name in trace.calls]
        first = numbers.index(0) if 0 in numbers else 0
        if numbers[first : first + len(trace.blocks)] != list(range(len(trace.blocks))) or numbers.count(0) > 1:
            return False
        if calls[0] != sorted(calls[0]) or calls[1] != sorted(calls[1], reverse=True):
            return False
        for before, middle, after in self._units:
            looks = [
                [(e.op.name, e.op.result, len(e.made), len(e.freed)) for e in unit] for unit in (before, middle, after)
            ]
            own, near = {n for event in middle for n in event.made}, {e.call for e in (*before, *middle, *after)}
            others = (event for event in trace.events if event.call not in near and event.phase != "update")
            if not looks[0] == looks[1] == looks[2] or any(own.intersection((*e.reads, *e.freed)) for e in others):
                return False
        return True

    @functools.cached_property
    def _copies(self) -> dict[str, int]:
        return {name: len(self.repeats.shifts_of(name)) for name in self.trace.weights}

    @functools.cached_property
    def _units(self) -> list[list[list[Event]]]:
        """For each stretch, the events of its three inner units."""
        period, numbers = self.repeats.period, [self.repeats.number_in(name) for name in self.trace.calls]
        found = []
        for stretch in self.repeats.stretches:
            places = [None if number is None else (number - stretch.middle) // period for number in numbers]
            found.append([[event for event in self.trace.events if places[event.call] == at] for at in (-1, 0, 1)])
        return found

    @functools.cached_property
    def _keys(self) -> dict[int, int]:
        """A neighbour's buffer gets the key of its counterpart in the middle unit, one unit earlier or later."""
        unit, keys = self.repeats.period * len(self.trace.buffers), dict[int, int]()
        for units in self._units:
            for numbers in zip(*([n for event in events for n in event.made] for events in units), strict=True):
                keys |= {number: numbers[1] + place * unit for place, number in enumerate(numbers, 1)}
        return keys

    def _moves_of(self, event: Event) -> list[Move]:
        buffers = self.trace.buffers

        def move(kind: Literal["take", "give", "finish"], number: int) -> Move:
            buffer, step = buffers[number], len(buffers) if number in self._keys else 0
            return Move(kind, self._keys.get(number, number), step, buffer.nbytes, buffer.role, buffer.weight or "")

        scratch = self.scratch(event.op) if event.made and event.group is None else 0
        moves = [*(move("take", number) for number in event.made), *[Move("borrow", -1, 0, scratch)] * bool(scratch)]
        return [*moves, *(move("give", n) for n in event.freed), *(move("finish", n) for n in event.finished)]
