"""Tells whether a model's result depends on how its batch is split: by its operators, or by its gradients."""

import torch
from torch import Tensor

from optforge.tracing.trace import Event, StepTrace

_ROUNDING = 1e-3
_ADDITIVE = ("add", "add_", "sub", "sub_", "rsub", "neg", "sum", "mean", "_to_copy", "clone", "copy_", "stack", "cat")
_SCALING = ("mul", "mul_", "div", "div_", "where", "masked_fill", "nan_to_num")


def coupling_in_gradients(whole: Tensor, halves: list[Tensor], weighted: Tensor) -> bool:
    """With independent samples, the whole batch's gradient is some weighted sum of its halves' gradients.

    The weights are fitted, so that a wrong count, which is a fault, is not mistaken for coupling. Terms with counts of
    their own fit no one weight, so the halves as a run has `weighted` them may match too.
    """
    if not whole.isfinite().all() or (weighted - whole).norm() <= _ROUNDING * whole.norm():
        return False
    basis = torch.stack(halves, 1).nan_to_num(0.0, 0.0, 0.0)
    fitted = basis @ torch.linalg.lstsq(basis, whole[:, None], driver="gelsd").solution[:, 0]
    return bool((fitted - whole).norm() > _ROUNDING * whole.norm())


def coupling_in_operators(small: StepTrace, large: StepTrace, ratio: float) -> str | None:
    """From traces of two batches, one `ratio` times the other. Samples may meet only in sums that the loss adds up."""
    events, others = _forward(small), _forward(large)
    if [event.op.name for event in events] != [event.op.name for event in others]:
        return "operators that change with the size of the batch"
    needed = _leading_to_loss(events)
    trained = {number for number, buffer in enumerate(small.buffers) if buffer.role == "parameters" and buffer.weight}
    per_sample: set[int] = set()
    pooled: set[int] = set()  # over the samples, from values that depend on the weights
    for index, (event, other) in enumerate(zip(events, others, strict=True)):
        base, results = event.op.base, _results(event)
        if index not in needed or not event.op.outputs:
            continue
        if "batch_norm" in base and any(arg is True for arg in event.op.args):
            return "BatchNorm"
        growth = other.op.outputs[0].numel / max(1, event.op.outputs[0].numel)
        is_trained, from_pools = not trained.isdisjoint(event.reads), len(pooled.intersection(event.reads))
        if is_trained and growth > 0.9 * ratio**2:
            return f"{base} over pairs of samples"
        is_linear = base in _ADDITIVE or (base in _SCALING and from_pools == 1 and event.op.outputs[0].numel == 1)
        if from_pools and (growth > 1 or not is_linear):
            return f"{base} of a statistic of the batch"
        if is_trained:
            trained.update(results)
            if growth > 1:
                per_sample.update(results)
            elif from_pools or not per_sample.isdisjoint(event.reads):
                pooled.update(results)
    return None


def _forward(trace: StepTrace) -> list[Event]:
    return [event for _, run in trace.segments["forward"] for event in run if not event.is_view]


def _results(event: Event) -> tuple[int, ...]:
    """Further results, such as a loss's count of its items, are bookkeeping."""
    return event.made[:1] or event.reads[:1]


def _leading_to_loss(events: list[Event]) -> set[int]:
    """The last event makes the first gradient from the loss."""
    wanted, found = set(events[-1].reads), set()
    for index in reversed(range(len(events) - 1)):
        if not wanted.isdisjoint(events[index].made or events[index].reads[:1]):
            found.add(index)
            wanted.update(events[index].reads)
    return found
