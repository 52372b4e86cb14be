"""A rough guess of how long torch.compile takes with a cold cache, from the number of operators that it compiles."""

from collections import defaultdict

from optforge.estimate.simulated_step import SimulatedStep
from optforge.tracing.step_replay import StepReplay

_START_S = 10.0
_OPERATOR_S = 0.05


def compile_seconds(step: SimulatedStep) -> float:
    """Returns the time that compiling adds to the start of a training. It is 0 for a recipe that does not compile."""
    compile_mode = step.simulation.recipe.compile_mode
    if not compile_mode.is_on:
        return 0.0
    traced = step.simulation.traced
    key = ("compile", compile_mode.by_block, traced.repeats)
    if key not in traced.costs:
        traced.costs[key] = _START_S + _OPERATOR_S * _operators_compiled(traced.replay, compile_mode.by_block)
    return traced.costs[key]


def _operators_compiled(replay: StepReplay, by_block: bool) -> int:
    trace = replay.trace
    names_by_call = defaultdict(list)
    for event in trace.events:
        if event.phase != "update" and not event.is_view:
            names_by_call[event.call].append(event.op.name)
    if not (by_block and trace.blocks):
        return sum(len(names_by_call[call.traced_call]) for call in replay.order)

    # Blocks that run the same operators are compiled once.
    counts_by_kind_of_block = {
        frozenset(names): len(names) for call, names in names_by_call.items() if trace.calls[call] in trace.blocks
    }
    return sum(counts_by_kind_of_block.values())
