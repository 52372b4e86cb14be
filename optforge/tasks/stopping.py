"""Two reasons to end a training early: a signal, and a loss that stays non-finite."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from optforge.errors import TrainingStoppedError
from optforge.runtime.world import World

_NON_FINITE_STEPS = 5  # one alone may be a batch with no labels


@contextmanager
def deferring_signals(world: World) -> Iterator[Callable[[], bool]]:
    """Gives a function that all ranks call between steps, and that tells whether any got SIGTERM or Ctrl-C."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: any(row[0] for row in world.exchange(len(received)))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def check_losses(losses: Sequence[float], at_end: bool = False) -> None:
    recent = losses[-2 if at_end else -_NON_FINITE_STEPS :]
    if len(recent) == (2 if at_end else _NON_FINITE_STEPS) and not any(map(math.isfinite, recent)):
        finite = [step for step, loss in enumerate(losses, 1) if math.isfinite(loss)]
        since = f"since step {finite[-1] + 1}, after {losses[finite[-1] - 1]:.4g}" if finite else "from the first step"
        fix = "Use a lower optimizer.lr, clip_norm or a wider precision" if finite else "Check the data and the weights"
        raise TrainingStoppedError(
            f"The loss has not been finite {since}, so the job stops. The earlier checkpoints are untouched. {fix}."
        )
