"""How ranks tell the process that reports: lines appended to a file, which outlive a rank that is killed."""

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
    def __init__(self, folder: Path) -> None:
        self.path = folder / ".events.jsonl"
        self._position = 0
        self._reading = threading.Lock()

    def emit(self, event: Event) -> None:
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(redacted(event)).encode() + b"\n")

    def drain(self, handle: Emit) -> None:
        if not self.path.exists():
            return
        with self._reading, self.path.open("rb") as file:
            file.seek(self._position)
            while (line := file.readline()).endswith(b"\n"):
                self._position += len(line)
                handle(json.loads(line))

    @contextmanager
    def followed(self, handle: Emit) -> Iterator[None]:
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
