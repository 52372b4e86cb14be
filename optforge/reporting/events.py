"""How the ranks tell the launching process what happens: they append events to a file, one JSON line each.

A file is used, and not a pipe or a queue, because what a rank has written is still there after it is killed, and
because ranks that torchrun has started share nothing else with the first one.

An event is a dict such as `{"say": "Saved."}` or `{"row": {"step": 3, "loss": 2.5}}`. `Report.handle` lists every kind.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optforge.reporting.secrets import redacted

Event = dict[str, Any]
Emit = Callable[[Event], None]


class EventFile:
    """The file of events in a job's output folder. Any number of processes may write to it, and one reads it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / ".events.jsonl"
        self._position = 0
        self._reading = threading.Lock()

    def emit(self, event: Event) -> None:
        """Appends an event, without its secrets. It is a single write, so the lines of several ranks do not mix."""
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(redacted(event)).encode() + b"\n")

    def drain(self, handle: Emit) -> None:
        """Calls `handle` on each event that this object has not read yet."""
        if not self.path.exists():
            return
        with self._reading, self.path.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if not line.endswith(b"\n"):
                    break  # A rank is still writing this line.
                self._position += len(line)
                handle(json.loads(line))

    @contextmanager
    def followed(self, handle: Emit) -> Iterator[None]:
        """Handles new events on a second thread during the block, and the last ones at its end. It deletes the file."""
        done = threading.Event()

        def follow() -> None:
            while not done.wait(0.1):
                self.drain(handle)

        self.path.unlink(missing_ok=True)
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.drain(handle)
            self.path.unlink(missing_ok=True)
