"""Two reasons to end a training early: a signal, and divergence."""

import math
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from optforge.errors import TrainingStoppedError
from optforge.training.managed_run import ManagedRun

# A training stops after this many losses in a row that are not finite. One alone may be a batch with no labels.
_NON_FINITE_STEPS = 5
# A training has diverged if it ends at this many times its first loss, where a first loss under 1 counts as 1.
_DIVERGED_FACTOR = 100
_UNTOUCHED = "The earlier checkpoints are untouched."
_FIX = "Use a lower optimizer.lr, clip_norm or a wider precision"


@contextmanager
def deferring_signals(run: ManagedRun) -> Iterator[None]:
    """Turns SIGTERM and Ctrl-C into a request to stop, which all ranks see between steps in `run.should_stop()`.

    A second Ctrl-C interrupts at once.
    """
    received: set[int] = set()

    def on_signal(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)
        run.request_stop()

    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier_handlers[number] = signal.signal(number, on_signal)
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def check_losses(losses: Sequence[float]) -> None:
    """Stops a training whose last few losses are all not finite."""
    recent = losses[-_NON_FINITE_STEPS:]
    if len(recent) == _NON_FINITE_STEPS and not any(map(math.isfinite, recent)):
        raise _not_finite(losses)


def check_outcome(losses: Sequence[float], grad_norm: float, val_loss: float | None) -> None:
    """Fails a training that has diverged by its end. `grad_norm` is that of the last step."""
    last_loss = losses[-1]
    has_finite_val_loss = val_loss is not None and math.isfinite(val_loss)
    if not math.isfinite(last_loss):
        # One such loss is excused by a batch with no labels, which has no gradient, or by a sound validation after an
        # update that fp16 skipped.
        is_only_one = len(losses) > 1 and math.isfinite(losses[-2])
        is_excused = is_only_one and (grad_norm == 0 or has_finite_val_loss)
        if not is_excused:
            raise _not_finite(losses)
    if val_loss is not None and not has_finite_val_loss:
        raise _diverged(f"The validation loss is not finite after step {len(losses)}")

    first_loss = next(loss for loss in losses if math.isfinite(loss))
    final_loss = last_loss if val_loss is None else val_loss
    if final_loss > _DIVERGED_FACTOR * max(1.0, abs(first_loss)):
        name = "loss" if val_loss is None else "validation loss"
        raise _diverged(f"The {name} ends at {final_loss:.4g}, and the loss began at {first_loss:.4g}")


def _diverged(symptom: str) -> TrainingStoppedError:
    return TrainingStoppedError(f"{symptom}, so the training has diverged. {_UNTOUCHED} {_FIX}.")


def _not_finite(losses: Sequence[float]) -> TrainingStoppedError:
    finite = [(step, loss) for step, loss in enumerate(losses, 1) if math.isfinite(loss)]
    if finite:
        last_step, last_loss = finite[-1]
        since = f"since step {last_step + 1}, after {last_loss:.4g}"
        fix = _FIX
    else:
        since = "from the first step"
        fix = "Check the data and the weights"
    return TrainingStoppedError(f"The loss has not been finite {since}, so the job stops. {_UNTOUCHED} {fix}.")
