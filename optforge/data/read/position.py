"""Where a reader is in a file, so that a later job can go on from there."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ReadPosition:
    """A reader notes each place at which it could start. Records since the last such place are read again."""

    position: int = 0  # in characters, or a parquet file's row group
    line: int = 1
    number: int = 0  # of the records in a JSON list so far
    since: int = 0  # records
    delivered: int = 0  # characters
    # The starts of the chunks from that of `position` on, each with what `seek` takes.
    anchors: deque[tuple[int, int]] = field(default_factory=lambda: deque([(0, 0)]))

    def passed(self, position: int, line: int, number: int = 0) -> None:
        self.position, self.line, self.number, self.since = position, line, number, 0
        while len(self.anchors) > 1 and self.anchors[1][0] <= position:
            self.anchors.popleft()

    def mark(self) -> dict[str, Any]:
        start, cookie = self.anchors[0]
        return {key: getattr(self, key) for key in ("position", "line", "number", "since")} | {
            "at": [start, str(cookie)]
        }

    @classmethod
    def at(cls, mark: dict[str, Any]) -> "ReadPosition":
        """With nothing counted `since`, as those records come again."""
        start, cookie = mark["at"]
        return cls(mark["position"], mark["line"], mark["number"], anchors=deque([(start, int(cookie))]))
