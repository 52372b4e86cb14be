"""Tells whether a model couples the samples of a batch, so that its result depends on how the batch is split.

BatchNorm and contrastive losses do. Splitting their batch into micro-batches would change the training in silence.
There are two tests: one reads real gradients, and one reads only traces.

The second traces the model at two batch sizes, say 2 and 3, and compares the size of each operator's result:

- One that grows by 3/2 has a part for each sample.
- One that grows by 9/4 has a part for each pair of samples, which is coupling.
- One that does not grow, and is made from per-sample values, is *pooled* over the batch, as a mean is. That is harmless
  while it is only added and scaled on its way to the loss. Any other use, such as `x - x.mean(0)`, is coupling.
"""

import torch
from torch import Tensor

from optforge.tracing.trace import Event, StepTrace

_RELATIVE_TOLERANCE = 1e-3
_ADDITIVE = ("add", "add_", "sub", "sub_", "rsub", "neg", "sum", "mean", "_to_copy", "clone", "copy_", "stack", "cat")
_SCALING = ("mul", "mul_", "div", "div_", "where", "masked_fill", "nan_to_num")


def coupling_in_gradients(of_batch: Tensor, of_halves: list[Tensor], accumulated: Tensor) -> bool:
    """Tells whether the gradient of a batch is no weighted sum of the gradients of its halves.

    With independent samples it is such a sum. The weights are fitted, so that a wrong token count, which is a fault,
    is not mistaken for coupling.

    Args:
        of_batch: The flat gradient of the entire batch.
        of_halves: The flat gradient of each half.
        accumulated: The gradient that a run accumulates from the halves. A loss whose terms have counts of their own
            fits no single weight for each half, so it is enough if this one matches.
    """
    if not of_batch.isfinite().all():
        return False
    tolerance = _RELATIVE_TOLERANCE * of_batch.norm()
    if (accumulated - of_batch).norm() <= tolerance:
        return False
    basis = torch.stack(of_halves, 1).nan_to_num(0.0, 0.0, 0.0)
    weights = torch.linalg.lstsq(basis, of_batch[:, None], driver="gelsd").solution[:, 0]
    return bool((basis @ weights - of_batch).norm() > tolerance)


def coupling_in_operators(small: StepTrace, large: StepTrace, ratio: float) -> str | None:
    """Names what couples the samples, or returns None. The batch of `large` is `ratio` times that of `small`."""
    events = _forward_kernels(small)
    larger_events = _forward_kernels(large)
    if [event.op.name for event in events] != [event.op.name for event in larger_events]:
        return "operators that change with the size of the batch"
    leading_to_loss = _leading_to_loss(events)

    # Three sets of buffers. What comes from the data alone, such as a count of labels, may be pooled freely.
    from_weights = {
        number for number, buffer in enumerate(small.buffers) if buffer.role == "parameters" and buffer.weight
    }
    per_sample: set[int] = set()
    pooled: set[int] = set()

    for index, (event, larger) in enumerate(zip(events, larger_events, strict=True)):
        if index not in leading_to_loss or not event.op.outputs:
            continue
        name = event.op.base
        if "batch_norm" in name and any(arg is True for arg in event.op.args):  # that argument is `training`
            return "BatchNorm"

        elements = event.op.outputs[0].numel
        growth = larger.op.outputs[0].numel / max(1, elements)
        depends_on_weights = not from_weights.isdisjoint(event.reads)
        if depends_on_weights and growth > 0.9 * ratio**2:
            return f"{name} over pairs of samples"

        pooled_inputs = len(pooled.intersection(event.reads))
        is_linear = name in _ADDITIVE or (name in _SCALING and pooled_inputs == 1 and elements == 1)
        if pooled_inputs and (growth > 1 or not is_linear):
            return f"{name} of a statistic of the batch"

        if depends_on_weights:
            # Further results, such as a loss's count of its items, are bookkeeping.
            result = _written_by(event)[:1]
            from_weights.update(result)
            if growth > 1:
                per_sample.update(result)
            elif pooled_inputs or not per_sample.isdisjoint(event.reads):
                pooled.update(result)
    return None


def _forward_kernels(trace: StepTrace) -> list[Event]:
    return [event for segment in trace.segments["forward"] for event in segment.events if not event.is_view]


def _written_by(event: Event) -> tuple[int, ...]:
    """Returns the buffers that an event makes. One that makes none works in place, on its first input."""
    return event.made or event.reads[:1]


def _leading_to_loss(events: list[Event]) -> set[int]:
    """Returns the indices of the events that the loss depends on, which leaves out those of mere metrics."""
    needed_buffers = set(events[-1].reads)  # the last event makes the first gradient from the loss
    indices = set()
    for index in reversed(range(len(events) - 1)):
        if not needed_buffers.isdisjoint(_written_by(events[index])):
            indices.add(index)
            needed_buffers.update(events[index].reads)
    return indices
