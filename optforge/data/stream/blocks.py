"""Reads a source a block at a time. A block is what a stream shuffles."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from optforge.data.notes import Notes
from optforge.data.read.position import START, ReadPosition
from optforge.data.read.source import Source, SourceReader, Unit
from optforge.interface import TextPiece

_MOST_CHARACTERS = 2**25  # in a block, whatever its number of units
_CHARACTERS_A_POSITION = 16  # of seq_len, so that a piece of plain text gives about four windows
_SHORTEST_PIECE = 2**10


class Block(NamedTuple):
    """Units in the order of their source, and where the first of them is."""

    start: ReadPosition
    units: list[Unit]


def read_blocks(source: Source, size: int, seq_len: int, notes: Notes, start: ReadPosition = START) -> Iterator[Block]:
    """Yields blocks of at most `size` units, from `start` to the end of the source."""
    piece_length = max(_SHORTEST_PIECE, _CHARACTERS_A_POSITION * seq_len)
    reader = SourceReader(source, notes, start, piece_length)
    while True:
        block = Block(reader.position(), [])
        characters = 0
        for unit in reader:
            block.units.append(unit)
            characters += len(unit.text) if isinstance(unit, TextPiece) else _characters_in(unit.values)
            if len(block.units) == size or characters >= _MOST_CHARACTERS:
                break
        if not block.units:
            return
        yield block


def _characters_in(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_characters_in, value.values()))
    if isinstance(value, list):
        return sum(map(_characters_in, value))
    return len(value) if isinstance(value, str | bytes) else 8
