"""The record of one training step: each operator, and the memory that it allocates and frees.

A `StepTrace` is a list of `Event`s, one for each operator, and a list of `Buffer`s, one for each storage. Events name
buffers by their *number*, which is their index in that list. For `h = relu(linear(x))`, with the weight in buffer 0 and
`x` in buffer 1, it holds:

    operator    reads     made    freed
    aten.t      (0,)      ()      []       a view, which makes no buffer
    aten.mm     (1, 0)    (2,)    []
    aten.relu   (2,)      (3,)    [2]      the product is freed before the next operator runs

Each event also belongs to a *call*. The model is seen as a row of layers (the embedding, each block, the head), and the
calls are numbered in the order of the forward pass. What runs between two layers counts towards the second, and what
follows the last layer is a call of its own, named "loss". A backward event has the call whose gradient it computes. So
a simulated rank can play only the calls of its pipeline stage, or gather a block's weights before its call.

recorder.py makes a trace. It has no values and no times: cost_model.py gives the time of its events.
"""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from optforge.tracing.operators import Op

Phase = Literal["forward", "backward", "update"]
Role = Literal["parameters", "gradients", "optimizer_state", "activations", "temporaries", "communication"]


@dataclass(slots=True)
class Buffer:
    """The memory of a tensor and of all its views.

    Attributes:
        nbytes: Its size.
        role: What it holds. Activations outlive the forward pass, and temporaries do not.
        call: The call that allocates it, or None if it is there before the step.
        weight: The name of the weight that it is, or whose gradient, optimizer state or update it is.
    """

    nbytes: int
    role: Role = "temporaries"
    call: int | None = None
    weight: str | None = None


@dataclass(slots=True)
class Event:
    """One call of an operator.

    Attributes:
        op: The operator, with the shapes of its arguments and results.
        phase: The part of the step that it runs in.
        call: The call that it belongs to, as an index into `StepTrace.calls`.
        in_layer: Whether it is part of that layer's `forward`, and not of a hook or of the code between two layers.
        reads: The buffers of its tensor arguments.
        made: The buffers that it allocates.
        freed: The buffers that are freed after it, before the next event.
        finished: The gradients that are complete after it.
        recomputed: Whether it is a forward operator that checkpointing runs again in the backward pass.
        group: The number of the compiled kernel that it is part of, or None if it is a kernel of its own.
    """

    op: Op
    phase: Phase
    call: int
    in_layer: bool
    reads: tuple[int, ...]
    made: tuple[int, ...]
    freed: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    recomputed: bool = False
    group: int | None = None

    @property
    def is_view(self) -> bool:
        """Whether it only makes a view, and so launches no kernel. The tracer records no arguments for those."""
        return not (self.op.args or self.op.kwargs)


@dataclass(frozen=True)
class Weight:
    """The size of one parameter."""

    nbytes: int
    numel: int
    rows: int  # the length of its first dimension, along which FSDP2 shards it
    trainable: bool


class TracedSegment(NamedTuple):
    """Consecutive events of one phase that belong to one call."""

    call: int
    events: list[Event]


@dataclass
class StepTrace:
    """The forward pass, the backward pass and the update of one micro-batch, on a rank that holds its full weights.

    Attributes:
        events: The operators, in the order in which they ran.
        buffers: Every storage that they touched, by number.
        calls: The name of the layer of each call, and last "loss".
        weights: The model's parameters, by name.
        blocks: For each block, the names of the weights that it alone has.
    """

    events: list[Event]
    buffers: list[Buffer]
    calls: list[str]
    weights: dict[str, Weight]
    blocks: dict[str, list[str]]

    @functools.cached_property
    def segments(self) -> dict[Phase, list[TracedSegment]]:
        """The events of each phase, cut wherever the call changes."""
        segments: dict[Phase, list[TracedSegment]] = {"forward": [], "backward": [], "update": []}
        for (phase, call), events in itertools.groupby(self.events, lambda event: (event.phase, event.call)):
            segments[phase].append(TracedSegment(call, list(events)))
        return segments

    @functools.cached_property
    def saved_bytes(self) -> Counter[int]:
        """The bytes of activations that each call keeps for the backward pass."""
        forward = [event for event in self.events if event.phase == "forward"]
        freed_in_forward = {number for event in forward for number in event.freed}
        saved: Counter[int] = Counter()
        for event in forward:
            for number in event.made:
                buffer = self.buffers[number]
                if buffer.role == "activations" and number not in freed_in_forward:
                    saved[event.call] += buffer.nbytes
        return saved
