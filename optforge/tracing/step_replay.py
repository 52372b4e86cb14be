"""Expands a trace that left out repeated blocks into the step of the full model, for a simulated rank to play.

The trace holds five of, say, 32 blocks, and traced block 2 stands for blocks 2 to 29 (see repeats.py). Its events are
not copied 28 times. The rank gets 28 `Segment`s that point to the same events, each with its *shift*: the number that
turns "layers.2" into the block that is being played. For the memory, the events of a segment are reduced to `Move`s,
such as "allocate 4 MiB under this key" and "free that key".

The hard part is the keys. A block frees buffers that its neighbour made, such as its input. In the trace block 2 frees
a buffer of block 1, but when it is played as block 9 it must free the buffer of block 8. So the buffers of traced
blocks 1, 2 and 3 are matched up in the order in which they are made, and all three get the number of the middle one,
plus an offset that grows by one stride with each block. Say that the trace has 1,000 buffers, which is the stride, and
that the outputs of blocks 1, 2 and 3 are buffers 140, 170 and 200:

    traced buffer    its key at a shift
    140              1170 + 1000 * shift
    170              2170 + 1000 * shift
    200              3170 + 1000 * shift

Played as block 8, the shift is 6, and the output is allocated under 8170. Played as block 9, the shift is 7, and the
move that frees buffer 140 has the key 8170 too. All other buffers exist once, and their key is their number.

This holds only if the three blocks do run alike, which `blocks_run_alike` checks. Where a model repeats a *unit* of
several blocks, read "unit" for "block".
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from optforge.tracing.operator_costs import model_flops
from optforge.tracing.operators import Op
from optforge.tracing.repeats import Repeats
from optforge.tracing.trace import Event, Phase, Role, StepTrace, Weight

MoveKind = Literal["take", "give", "borrow", "finish"]

_PASSES: tuple[Phase, ...] = ("forward", "backward")
_NO_KEY = -1


class Segment(NamedTuple):
    """The forward or backward work of one call of a layer in the full model."""

    call: int  # an index into `StepReplay.calls`
    index: int  # type: ignore[assignment]  # of its events, in the trace's `segments` of that phase
    shift: int
    is_copy: bool  # whether its events are played for several blocks, so that its peak lies between its neighbours'


class Move(NamedTuple):
    """One thing that an operator does to memory.

    Attributes:
        kind: "take" allocates a buffer and "give" frees it. "borrow" is a workspace, which lives only while the
            operator runs. "finish" says that the buffer now holds the complete gradient of `weight`.
        key: Identifies the buffer, at a shift of 0.
        step: What each block of shift adds to the key. It is 0 for a buffer that exists only once.
        nbytes: The buffer's size.
        role: What the buffer holds.
        weight: The weight whose gradient, state or update the buffer is, or "".
    """

    kind: MoveKind
    key: int
    step: int = 0
    nbytes: int = 0
    role: Role = "temporaries"
    weight: str = ""


class UpdateEvent(NamedTuple):
    """An operator of the optimizer, and how many times as much work the full model has for it."""

    event: Event
    times: float


class _InnerUnits(NamedTuple):
    """The events of the middle unit of a stretch, and of its two neighbours."""

    before: list[Event]
    middle: list[Event]
    after: list[Event]


class StepReplay:
    """The names, the order and the memory moves of the full model's step.

    Attributes:
        trace: The trace, which may be of a shortened model.
        repeats: The blocks that it left out.
        scratch: Gives the bytes of an operator's workspace.
        order: For each call of the full model, the traced call that stands for it and its shift.
        calls: The name of the layer of each of those calls, and last "loss".
        weights: The full model's weights, by name.
        blocks: For each block of the full model, the names of the weights that it alone has.
    """

    def __init__(self, trace: StepTrace, repeats: Repeats, scratch: Callable[[Op], int]) -> None:
        self.trace = trace
        self.repeats = repeats
        self.scratch = scratch
        self.order = repeats.order(trace.calls)
        self.calls = [repeats.shifted(trace.calls[traced_call], shift) for traced_call, shift in self.order]
        self.weights: dict[str, Weight] = repeats.spread(trace.weights)
        self.blocks: dict[str, list[str]] = {}
        for block, names in trace.blocks.items():
            for shift in repeats.shifts_of(block):
                self.blocks[repeats.shifted(block, shift)] = [repeats.shifted(name, shift) for name in names]
        self._moves: dict[tuple[Phase, int, bool], list[Move]] = {}

    # The forward and the backward pass

    @functools.cached_property
    def segments(self) -> dict[Phase, list[Segment]]:
        """The segments of the forward pass and of the backward pass, each in the order in which they run."""
        stands_for = defaultdict(list)
        for call, (traced_call, shift) in enumerate(self.order):
            stands_for[traced_call].append((call, shift))

        by_phase: dict[Phase, list[Segment]] = {}
        for phase in _PASSES:
            segments = []
            for index, traced in enumerate(self.trace.segments[phase]):
                copies = stands_for[traced.call]
                segments += [Segment(call, index, shift, is_copy=len(copies) > 1) for call, shift in copies]
            if self.repeats.stretches:
                segments.sort(key=lambda segment: segment.call, reverse=phase == "backward")
            by_phase[phase] = segments
        return by_phase

    def moves(self, phase: Phase, index: int, in_detail: bool) -> list[Move]:
        """Returns what a segment does to memory, in order.

        Args:
            phase: The pass that the segment is part of.
            index: The segment's `index`.
            in_detail: False leaves out the buffers that live only within the segment. That is much quicker to play,
                and enough for a segment in which the peak cannot lie.
        """
        if (phase, index, in_detail) not in self._moves:
            moves = [move for event in self.trace.segments[phase][index].events for move in self._moves_of(event)]
            taken = {move.key for move in moves if move.kind == "take"}
            given = {move.key for move in moves if move.kind == "give"}
            short_lived = taken & given
            lasting = [move for move in moves if move.kind != "borrow" and move.key not in short_lived]
            self._moves[phase, index, True] = moves
            self._moves[phase, index, False] = lasting
        return self._moves[phase, index, in_detail]

    def _moves_of(self, event: Event) -> list[Move]:
        moves = [self._move("take", number) for number in event.made]
        is_compiled = event.group is not None
        if event.made and not is_compiled:
            workspace_bytes = self.scratch(event.op)
            if workspace_bytes:
                moves.append(Move("borrow", _NO_KEY, nbytes=workspace_bytes))
        moves += [self._move("give", number) for number in event.freed]
        moves += [self._move("finish", number) for number in event.finished]
        return moves

    def _move(self, kind: MoveKind, number: int) -> Move:
        buffer = self.trace.buffers[number]
        if number in self._repeated_keys:
            key = self._repeated_keys[number]
            step = len(self.trace.buffers)
        else:
            key = number
            step = 0
        return Move(kind, key, step, buffer.nbytes, buffer.role, buffer.weight or "")

    @functools.cached_property
    def _repeated_keys(self) -> dict[int, int]:
        """The keys of the buffers that the inner units make, by buffer number, as in the table in the header."""
        stride = self.repeats.period * len(self.trace.buffers)
        keys = {}
        for units in self._inner_units:
            counterparts = zip(_made_in(units.before), _made_in(units.middle), _made_in(units.after), strict=True)
            for before, middle, after in counterparts:
                keys[before] = middle + stride
                keys[middle] = middle + 2 * stride
                keys[after] = middle + 3 * stride
        return keys

    @functools.cached_property
    def _inner_units(self) -> list[_InnerUnits]:
        """The three inner units of each stretch."""
        repeats = self.repeats
        block_of_call = [repeats.block_number(name) for name in self.trace.calls]
        found = []
        for stretch in repeats.stretches:
            events_by_distance = defaultdict(list)  # in units, from the middle one
            for event in self.trace.events:
                block = block_of_call[event.call]
                if block is not None:
                    events_by_distance[(block - stretch.middle) // repeats.period].append(event)
            found.append(_InnerUnits(events_by_distance[-1], events_by_distance[0], events_by_distance[1]))
        return found

    # The optimizer's update

    @functools.cached_property
    def update(self) -> list[UpdateEvent]:
        """The optimizer's operators, each scaled by how many weights of the full model its operands stand for."""
        buffers = self.trace.buffers
        copies = {name: len(self.repeats.shifts_of(name)) for name in self.trace.weights}
        found = []
        times = 1.0  # an operator that reads nothing of a weight is scaled like the one before it
        for segment in self.trace.segments["update"]:
            for event in segment.events:
                traced_bytes = 0
                full_bytes = 0
                for number in event.reads:
                    buffer = buffers[number]
                    if buffer.weight:
                        nbytes = max(1, buffer.nbytes)
                        traced_bytes += nbytes
                        full_bytes += nbytes * copies[buffer.weight]
                if traced_bytes:
                    times = full_bytes / traced_bytes
                found.append(UpdateEvent(event, times))
        return found

    @functools.cached_property
    def update_moves(self) -> list[Move]:
        """What the optimizer allocates and frees for the full model. The names and keys are shifted already.

        A foreach operator holds a temporary for every weight at once, so each of its buffers is repeated for the
        blocks that were left out. An operator on one weight frees its temporary before the next weight's turn, so one
        is enough. The optimizer's state is always repeated.
        """
        buffers = self.trace.buffers
        takes_by_buffer: dict[int, list[Move]] = {}
        moves: list[Move] = []
        pending: list[Move] = []  # allocations for single weights, which the real optimizer makes block by block
        for event, _ in self.update:
            weights_read = {buffers[number].weight for number in event.reads} - {None}
            is_foreach = len(weights_read) > 1
            takes = []
            for number in event.made:
                is_repeated = is_foreach or buffers[number].role == "optimizer_state"
                takes_by_buffer[number] = self._update_takes(number, is_repeated)
                takes += takes_by_buffer[number]
            gives = [take._replace(kind="give") for number in event.freed for take in takes_by_buffer.get(number, ())]
            if is_foreach or gives:
                moves += self._by_block(pending) + self._by_block(takes) + self._by_block(gives)
                pending = []
            else:
                pending += takes
        return moves + self._by_block(pending)

    def _update_takes(self, number: int, is_repeated: bool) -> list[Move]:
        buffer = self.trace.buffers[number]
        weight = buffer.weight or ""
        shifts = self.repeats.shifts_of(weight)
        if not is_repeated:
            shifts = shifts[:1]
        stride = len(self.trace.buffers)
        return [
            Move("take", number + shift * stride, 0, buffer.nbytes, buffer.role, self.repeats.shifted(weight, shift))
            for shift in shifts
        ]

    def _by_block(self, moves: list[Move]) -> list[Move]:
        return self.repeats.sorted_by_block(moves, name_of=lambda move: move.weight)

    # Totals for the full model

    @functools.cached_property
    def saved_bytes(self) -> list[int]:
        """The bytes of activations that each call keeps for the backward pass."""
        return [self.trace.saved_bytes[call.traced_call] for call in self.order]

    @functools.cached_property
    def flops(self) -> float:
        """The arithmetic of both passes as MFU counts it, which is without recomputation."""
        return self._flops_of(lambda op: True)

    @functools.cached_property
    def matmul_flops(self) -> float:
        """The part of `flops` that is in products with a weight, and so is the same under every attention kernel."""
        return self._flops_of(lambda op: op.base in ("mm", "addmm"))

    def _flops_of(self, is_counted: Callable[[Op], bool]) -> float:
        copies = Counter(call.traced_call for call in self.order)
        events = (event for event in self.trace.events if event.phase != "update" and not event.recomputed)
        kernels = (event for event in events if not event.is_view and is_counted(event.op))
        return sum(model_flops(event.op) * copies[event.call] for event in kernels)

    def bytes_by_weight(self, role: Role) -> dict[str, int]:
        """Returns the bytes that each weight has in this role, such as its gradient or its optimizer state."""
        return self._bytes_by_role_and_weight.get(role, {})

    @functools.cached_property
    def _bytes_by_role_and_weight(self) -> dict[Role, dict[str, int]]:
        traced: dict[Role, Counter[str]] = defaultdict(Counter)
        for buffer in self.trace.buffers:
            if buffer.weight and buffer.role != "temporaries":
                traced[buffer.role][buffer.weight] += buffer.nbytes
        return {role: self.repeats.spread(by_weight) for role, by_weight in traced.items()}

    # Whether the trace may be expanded

    def blocks_run_alike(self) -> bool:
        """Tells whether playing each middle unit many times gives the step of the full model."""
        if not self.repeats.stretches:
            return True
        if not self._calls_blocks_in_order():
            return False
        for units in self._inner_units:
            if not _outline(units.before) == _outline(units.middle) == _outline(units.after):
                return False
            if self._is_used_beyond_neighbours(units):
                return False
        return True

    def _calls_blocks_in_order(self) -> bool:
        """Tells whether the blocks are called once and in a row, and the backward pass goes through them in reverse."""
        trace = self.trace
        block_of_call = [self.repeats.block_number(name) for name in trace.calls]
        if block_of_call.count(0) > 1:
            return False
        first = block_of_call.index(0) if 0 in block_of_call else 0
        if block_of_call[first : first + len(trace.blocks)] != list(range(len(trace.blocks))):
            return False
        forward = [segment.call for segment in trace.segments["forward"]]
        backward = [segment.call for segment in trace.segments["backward"]]
        return forward == sorted(forward) and backward == sorted(backward, reverse=True)

    def _is_used_beyond_neighbours(self, units: _InnerUnits) -> bool:
        """Tells whether a farther layer reads or frees a buffer of the middle unit, as with a long skip connection."""
        made = set(_made_in(units.middle))
        near_calls = {event.call for unit in units for event in unit}
        for event in self.trace.events:
            is_far = event.call not in near_calls and event.phase != "update"
            if is_far and not made.isdisjoint((*event.reads, *event.freed)):
                return True
        return False


def _made_in(events: list[Event]) -> list[int]:
    return [number for event in events for number in event.made]


def _outline(events: list[Event]) -> list[object]:
    """Describes events without their buffer numbers, so that those of two units can be compared."""
    return [(event.op.name, event.op.result, len(event.made), len(event.freed)) for event in events]
