"""A trace, and what the techniques' `cost` has added that a trace cannot see."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from optforge.tracing.operator_costs import scratch_on_gpu
from optforge.tracing.operators import Op
from optforge.tracing.repeats import WHOLE, Repeats
from optforge.tracing.step_replay import StepReplay
from optforge.tracing.trace import StepTrace


@dataclass
class TracedStep:
    trace: StepTrace
    tokens: int
    notes: list[str]  # on what was assumed, or is not known
    checkpointed: dict[str, bool]  # this and the next name the whole model's parts
    widening: dict[str, float]  # of each weight's shards, over the half copy that the trace has
    fusions: list[str]
    repeats: Repeats = WHOLE
    tests_values: bool = False
    scratch: Callable[[Op], int] = scratch_on_gpu  # the bytes that an operator takes only while it runs
    launches_compiled: bool = True  # whether the host launches each compiled kernel, rather than a graph of them
    uses_host: bool = True  # false if the whole step is one graph
    gathered_share: float = 1  # of the blocks' bytes, that FSDP2 sends
    costs: dict[Any, Any] = field(default_factory=dict)  # of its segments, for each cost model

    @functools.cached_property
    def replay(self) -> StepReplay:
        return StepReplay(self.trace, self.repeats, self.scratch)
