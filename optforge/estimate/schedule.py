"""The order in which each pipeline stage runs its passes, and when the stages finish.

A pipeline cuts the model into *chunks*. A *stage* is the rank that holds one, or under an interleaved schedule several:
stage 0 of 2 then has chunks 0 and 2. With 2 stages and 3 micro-batches, the schedules give these orders, in which F1 is
the forward pass of micro-batch 1 and B1 its backward pass:

    no pipeline             F0 B0 F1 B1 F2 B2
    gpipe, each stage       F0 F1 F2 B0 B1 B2
    1f1b, stage 0           F0 F1 B0 F2 B1 B2
    1f1b, stage 1           F0 B0 F1 B1 F2 B2

zero_bubble is like 1f1b, but splits each backward pass into the gradient of the inputs, which the stage before waits
for, and the gradients of the weights, which can be put off. The orders are those of torch.distributed.pipelining.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from optforge.recipe.options.pipeline import Pipeline

ActionKind = Literal["forward", "backward", "inputs", "weights"]  # the last two are the halves of a backward pass


class Action(NamedTuple):
    """One pass of one micro-batch through one chunk."""

    kind: ActionKind
    chunk: int
    micro_batch: int


def actions_of(pipeline: Pipeline, stage: int, micro_batches: int) -> list[Action]:
    """Returns all that one stage does in a step, in order."""
    if not pipeline.is_on:
        return _in_waves(chunk=0, micro_batches=micro_batches, wave_size=1)
    if pipeline.in_waves:
        return _in_waves(stage, micro_batches, wave_size=pipeline.max_in_flight or micro_batches)
    return _one_forward_one_backward(pipeline, stage, micro_batches)


def chunks_of(pipeline: Pipeline, stage: int) -> range:
    """Returns the chunks that a stage holds."""
    return range(stage, pipeline.all_chunks, pipeline.stages)


def finish_times(
    orders: Sequence[Sequence[Action]], duration_ms: Mapping[tuple[ActionKind, int], float], send_ms: Sequence[float]
) -> list[float]:
    """Returns when each stage is done, if every action waits for the one whose result it needs.

    Args:
        orders: The actions of each stage.
        duration_ms: How long an action takes, by its kind and its chunk.
        send_ms: For each chunk, how long it takes to send its input, or the gradient of that input.
    """
    chunks = len(send_ms)
    finished_at: dict[Action, float] = {}
    clocks = [0.0] * len(orders)
    next_places = [0] * len(orders)
    # The stages take turns, and each goes on until it needs a result that is not there yet.
    while len(finished_at) < sum(map(len, orders)):
        finished_before = len(finished_at)
        for stage, order in enumerate(orders):
            for place in range(next_places[stage], len(order)):
                action = order[place]
                awaited = _awaited_by(action, chunks)
                if awaited is not None:
                    if awaited not in finished_at:
                        break
                    arrives_at = finished_at[awaited] + send_ms[max(action.chunk, awaited.chunk)]
                    clocks[stage] = max(clocks[stage], arrives_at)
                clocks[stage] += duration_ms[action.kind, action.chunk]
                finished_at[action] = clocks[stage]
                next_places[stage] += 1
        assert len(finished_at) > finished_before, "the schedule waits for itself"
    return clocks


def _awaited_by(action: Action, chunks: int) -> Action | None:
    """Returns the action of the neighbouring chunk whose result this one needs, if it needs one."""
    neighbour = action.chunk - 1 if action.kind == "forward" else action.chunk + 1
    if action.kind == "weights" or not 0 <= neighbour < chunks:
        return None
    return Action(action.kind, neighbour, action.micro_batch)


def _in_waves(chunk: int, micro_batches: int, wave_size: int) -> list[Action]:
    """Runs the forward passes of a wave of micro-batches, then their backward passes, and then the next wave."""
    order = []
    for start in range(0, micro_batches, wave_size):
        wave = range(start, min(start + wave_size, micro_batches))
        order += [Action("forward", chunk, index) for index in wave]
        order += [Action("backward", chunk, index) for index in wave]
    return order


def _one_forward_one_backward(pipeline: Pipeline, stage: int, micro_batches: int) -> list[Action]:
    """Runs forward passes until the pipeline is full, and from then on a forward and a backward pass in turn."""
    chunks = chunks_of(pipeline, stage)
    # A stage with several chunks takes a round of micro-batches through one chunk before it turns to the next.
    round_size = micro_batches
    if len(chunks) > 1:
        round_size = micro_batches // max(1, micro_batches // pipeline.stages)
    rounds = [range(start, start + round_size) for start in range(0, micro_batches, round_size)]

    backward_kind: ActionKind = "inputs" if pipeline.splits_backward else "backward"
    forwards = []
    backwards = []
    for indices in rounds:
        forwards += [Action("forward", chunk, index) for chunk in chunks for index in indices]
        backwards += [Action(backward_kind, chunk, index) for chunk in reversed(chunks) for index in indices]

    later_stages = pipeline.stages - 1 - stage
    warm_up = (len(chunks) - 1) * round_size + (2 if pipeline.interleaves else 1) * later_stages
    order = forwards[:warm_up]
    put_off: list[Action] = []
    for place, backward in enumerate(backwards, warm_up):
        if place < len(forwards):
            order.append(forwards[place])
        order.append(backward)
        if pipeline.splits_backward:
            put_off.append(Action("weights", backward.chunk, backward.micro_batch))
        if len(put_off) > stage:  # stage n puts off the weights' gradients of n micro-batches
            order.append(put_off.pop(0))
    return order + put_off
