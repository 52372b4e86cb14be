"""What all simulated ranks of a step share: the trace, the recipe, the layout, and the cost of the trace's parts."""

import itertools
from dataclasses import dataclass

from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe
from optforge.tracing.cost_model import Cost, CostModel, summed
from optforge.tracing.operator_costs import COLLECTIVE
from optforge.tracing.trace import Event, Phase
from optforge.tracing.traced_step import TracedStep
from optforge.tracing.varlen_costs import grows_with_square

_COMPILED_CALL_LAUNCHES = (
    12  # The guards and wrappers of a compiled block cost the host as much as this many operators.
)


@dataclass
class Simulation:
    """A traced micro-batch, and the ranks and the hardware that it is to be played on.

    Attributes:
        traced: The trace.
        recipe: The recipe, of which the trace shows only what happens on one device.
        cost_model: Gives the times of operators and collectives.
        layout: The arrangement of the ranks.
        workspace_bytes: What cuBLAS keeps for each pass, from its first matmul on.
        shard_widening: How much wider the shards are than the traced weights. It is for the published runs of other
            trainers, which are traced as all half.
        reduce_widening: How much wider the gradients are reduced than they are traced, for the same runs.
        attention_share: The share of the traced attention's work that is left with varlen attention.
        scale: The size of the micro-batch over that of the traced one, for a lower bound that needs no new trace.
    """

    traced: TracedStep
    recipe: Recipe
    cost_model: CostModel
    layout: Layout
    workspace_bytes: int = 0
    shard_widening: int = 1
    reduce_widening: float = 1
    attention_share: float = 1
    scale: float = 1

    def widening(self, name: str) -> float:
        """Returns how much wider a weight's shards and optimizer state are than what the trace has.

        With half-precision gathers it is 2, since the trace has the bf16 copy and the shards are fp32.
        """
        return self.shard_widening * self.traced.widening.get(name, 1)


def segment_cost(simulation: Simulation, phase: Phase, index: int) -> Cost:
    """Returns the cost of one segment of the trace, which is what one layer does in one pass."""
    traced = simulation.traced
    key = (simulation.cost_model, phase, index, simulation.attention_share, traced.launches_compiled)
    if key not in traced.costs:
        _call, events = traced.trace.segments[phase][index]
        traced.costs[key] = _segment_cost_as_traced(simulation, events)
    cost: Cost = traced.costs[key]
    if simulation.scale == 1:
        return cost
    # A larger micro-batch has the same operators, so the host's part stays.
    return cost.times(simulation.scale)._replace(host_ms=cost.host_ms, launches=cost.launches)


def update_cost(simulation: Simulation) -> Cost:
    """Returns the cost of a steady update of the full model on one device."""
    traced = simulation.traced
    key = (simulation.cost_model, traced.replay.repeats)
    if key not in traced.costs:
        steady = [(event, times) for event, times in traced.replay.update if not _creates_state(traced, event)]
        costs = []
        # `times` is how much more work the full model has for an operator than the traced blocks have.
        for times, run in itertools.groupby(steady, key=_times_of):
            events = [event for event, _ in run]
            costs.append(_cost_of_events(simulation, events).times(times))
        traced.costs[key] = summed(costs)
    return traced.costs[key]


def _times_of(entry: tuple[Event, float]) -> float:
    _event, times = entry
    return times


def _creates_state(traced: TracedStep, event: Event) -> bool:
    """Whether the operator makes optimizer state, which happens only in the first update."""
    return any(traced.trace.buffers[number].role == "optimizer_state" for number in event.made)


def _segment_cost_as_traced(simulation: Simulation, events: list[Event]) -> Cost:
    cost_model = simulation.cost_model
    cost = _cost_of_events(simulation, events)

    if simulation.attention_share != 1:
        attention_events = [event for event in events if grows_with_square(event.op)]
        attention = cost_model.cost(attention_events, simulation.traced.trace)
        on_device = Cost(attention.compute_ms, attention.memory_ms)
        cost = summed([cost, on_device.times(simulation.attention_share - 1)])

    # The trace has the collectives of tensor and context parallelism.
    tensor_ranks = simulation.layout.tensor
    for event in events:
        if event.op.name != COLLECTIVE:
            continue
        _, kind, ranks = event.op.args
        is_over_tensor_ranks = kind != "all_to_all" and ranks == tensor_ranks
        stride = 1 if is_over_tensor_ranks else tensor_ranks  # It is the distance between the group's ranks.
        nbytes = max(event.op.inputs[0].nbytes, event.op.outputs[0].nbytes)
        cost = cost._replace(network_ms=cost.network_ms + cost_model.collective_ms(kind, nbytes, ranks, stride))
    return cost


def _cost_of_events(simulation: Simulation, events: list[Event]) -> Cost:
    traced = simulation.traced
    cost = simulation.cost_model.cost(events, traced.trace)
    is_compiled = any(event.group is not None for event in events)
    if not is_compiled:
        return cost
    launches = cost.launches if traced.launches_compiled else 0
    return cost._replace(host_ms=(launches + _COMPILED_CALL_LAUNCHES) * simulation.cost_model.host_ms)
