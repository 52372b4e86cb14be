"""A rank's position in a stream, and how a checkpoint stores it: as dicts and lists of plain numbers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from optforge.data.read.position import START, Anchor, ReadPosition

_FORMAT = 2


class StreamPosition(NamedTuple):
    """A place among one rank's samples. The default is the start of the stream.

    Attributes:
        epoch: The number of passes over the source that are finished.
        block: The number of the block within its epoch.
        block_start: Where that block starts in the source.
        dealt_before: The number of units in all earlier blocks and epochs, which decides whose turn it is.
        unit: The index in the shuffled block at which the handful starts.
        leftover: The tokens of running text that the handful before it left over, too few for a window.
        taken: The number of the handful's samples that have been trained on.
    """

    epoch: int = 0
    block: int = 0
    block_start: ReadPosition = START
    dealt_before: int = 0
    unit: int = 0
    leftover: tuple[int, ...] = ()
    taken: int = 0

    def to_stored(self) -> dict[str, Any]:
        """Returns the form that a checkpoint holds."""
        block_start = self.block_start._asdict() | {"anchor": self.block_start.anchor._asdict()}
        return self._asdict() | {"format": _FORMAT, "block_start": block_start, "leftover": list(self.leftover)}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "StreamPosition":
        """Reads the result of `to_stored`, or a position that version 0.1 has stored."""
        if "format" not in stored:
            return _from_format_1(stored)
        values = {name: stored[name] for name in cls._fields}
        block_start = stored["block_start"] | {"anchor": Anchor(**stored["block_start"]["anchor"])}
        values["block_start"] = ReadPosition(**block_start)
        values["leftover"] = tuple(stored["leftover"])
        return cls(**values)


def earliest_position(positions: Iterable[StreamPosition]) -> StreamPosition:
    """Returns the position from which another number of ranks goes on. It repeats the handfuls that were begun."""
    first = min(positions, key=lambda position: (position.epoch, position.block, position.unit))
    return first._replace(leftover=(), taken=0)


def _from_format_1(stored: dict[str, Any]) -> StreamPosition:
    """Format 1 has the same numbers under other names, except for its anchor.

    That was a cookie of `TextIOWrapper.tell`, whose meaning is private to CPython, and it is dropped. The reader then
    decodes the file from its start up to the stored character, once.
    """
    mark = stored["mark"]
    if mark is None:
        block_start = START
    elif "table" in mark:
        block_start = ReadPosition(offset=mark["rows"], table_state=mark["table"])
    else:
        block_start = ReadPosition(
            file=mark["file"], offset=mark["position"], line=mark["line"], list_items=mark["number"], skip=mark["since"]
        )
    return StreamPosition(
        epoch=stored["epoch"],
        block=stored["block"],
        block_start=block_start,
        dealt_before=stored["before"],
        unit=stored["record"],
        leftover=tuple(stored["rest"]),
        taken=stored["taken"],
    )
