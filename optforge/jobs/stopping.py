"""Two reasons to end a training early: a signal, and divergence."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from optforge.errors import TrainingStoppedError
from optforge.training.managed_run import ManagedRun

_NON_FINITE_STEPS = 5  # one alone may be a batch with no labels
_EXPLODED = 100  # times the first loss, or times 1 if that is less
_UNTOUCHED = "The earlier checkpoints are untouched."
_FIX = "Use a lower optimizer.lr, clip_norm or a wider precision"


@contextmanager
def deferring_signals(run: ManagedRun) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells, between steps and alike on all ranks, whether any got SIGTERM or Ctrl-C.

    The wish travels with the messages that a step sends anyway.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        run.request_stop()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield run.should_stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def check_losses(losses: Sequence[float]) -> None:
    if len(losses) >= _NON_FINITE_STEPS and not any(map(math.isfinite, losses[-_NON_FINITE_STEPS:])):
        raise _not_finite(losses)


def check_outcome(losses: Sequence[float], grad_norm: float, val_loss: float | None) -> None:
    """At the end of a training. `grad_norm` is that of the last step."""
    last = losses[-1]
    # One such loss is excused by a batch with no labels, or by an update that fp16 skipped before a sound validation.
    excused = len(losses) > 1 and math.isfinite(losses[-2]) and (grad_norm == 0 or math.isfinite(val_loss or math.nan))
    if not (math.isfinite(last) or excused):
        raise _not_finite(losses)
    if val_loss is not None and not math.isfinite(val_loss):
        raise _diverged(f"The validation loss is not finite after step {len(losses)}")
    first = next(filter(math.isfinite, losses))
    name, final = ("loss", last) if val_loss is None else ("validation loss", val_loss)
    if final > _EXPLODED * max(1.0, abs(first)):
        raise _diverged(f"The {name} ends at {final:.4g}, and the loss began at {first:.4g}")


def _diverged(evidence: str) -> TrainingStoppedError:
    return TrainingStoppedError(f"{evidence}, so the training has diverged. {_UNTOUCHED} {_FIX}.")


def _not_finite(losses: Sequence[float]) -> TrainingStoppedError:
    finite = [step for step, loss in enumerate(losses, 1) if math.isfinite(loss)]
    since = f"since step {finite[-1] + 1}, after {losses[finite[-1] - 1]:.4g}" if finite else "from the first step"
    fix = _FIX if finite else "Check the data and the weights"
    return TrainingStoppedError(f"The loss has not been finite {since}, so the job stops. {_UNTOUCHED} {fix}.")
