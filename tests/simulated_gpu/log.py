"""What the simulated GPU was asked to do, operator by operator.

An event is a line of text whose first word is its kind:

    kernel NAME         a launch; torch's own kernels have their mangled C++ names
    gemm NAME           a call of cuBLAS
    memset
    copy DIRECTION      h2d, d2h or d2d, followed by "pageable" if the host's side is not pinned
    graph               a CUDA graph's replay
    collective NAME     what NCCL would have been asked for
    wait WHAT           the host waits for a stream, an event or the device, or in cudaFree
    pin                 page-locked host memory is allocated
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tests.simulated_gpu import stub


@dataclass
class Call:
    """An operator or a Triton kernel, with the events that it caused itself and not through other operators."""

    op: Any  # an OpOverload, a Triton kernel's Python function, or None for events outside both
    args: tuple  # empty for a Triton kernel, which has all of its arguments in `kwargs`
    kwargs: dict[str, Any]
    result: Any
    events: list[str]

    @property
    def is_triton(self) -> bool:
        return self.op is not None and not hasattr(self.op, "_schema")

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument that was given, by name."""
        if self.op is None or self.is_triton:
            return self.kwargs
        names = [argument.name for argument in self.op._schema.arguments]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @property
    def stalls(self) -> list[str]:
        """The events that hold up the host until the GPU has caught up."""
        return [event for event in self.events if event.startswith("wait") or event.endswith("pageable")]


observers: list[Callable[[Call], None]] = []


@contextmanager
def observing(callback: Callable[[Call], None] | None = None) -> Iterator[list[Call]]:
    """Gives a list that gets a `Call` for everything that launches, copies or waits.

    The list keeps the calls' tensors alive. With a callback, each call is passed to it as it happens, and none is kept.
    """
    if not stub.is_loaded():
        raise stub.CannotSimulateError("Only the simulated GPU has a log. Mark this test `simulated_only`.")
    calls: list[Call] = []
    report()  # what happened before belongs to the earlier observers
    observers.append(calls.append if callback is None else callback)
    stub.set_logging(True)
    try:
        yield calls
    finally:
        try:
            report()
        finally:  # the observer may refuse what was left in the log
            observers.pop()
            stub.set_logging(bool(observers))


def report(
    op: Any = None,
    args: tuple = (),
    kwargs: dict[str, Any] | None = None,
    result: Any = None,
    events: Iterable[str] = (),
) -> None:
    """Tells the observers of `events` and of all that the stub has logged since the last report."""
    if not observers:
        return
    events = [*events, *stub.take_log()]
    if events:
        call = Call(op, args, kwargs or {}, result, events)
        for observer in observers:
            observer(call)
