"""Where a reader is in a source, in plain numbers, so that a later job can go on from there.

A reader cannot start just anywhere, but only at a restart point such as the beginning of a record or of a parquet row
group. A position is the last restart point, and the number of records that were read since. For a text file it also
has an anchor, which ties a character to a byte, so that the reader can seek there:

    ReadPosition(file=0, offset=70_210, line=812, skip=1, anchor=Anchor(character=65_101, byte=65_536, line=754))

This reader seeks to byte 65,536, decodes and drops the 5,109 characters up to the record on line 812, reads that record
again, and gives the one after it.
"""

from collections import deque
from typing import Any, NamedTuple

from optforge.interface import PIECE_MARGIN


class Anchor(NamedTuple):
    """A place in a text file at which decoding can start."""

    character: int = 0  # after newlines have been translated
    byte: int = 0  # after decompression
    line: int = 1
    decoder_state: int = 0  # the number from the codec's `getstate`, which holds the byte order of UTF-16


class ReadPosition(NamedTuple):
    """A place in a source. The default is its start.

    Attributes:
        file: The index of the file among those of the source.
        offset: The restart point. It counts characters of a text file, row groups of parquet, or rows of a table.
        line: The number of the line or row at the restart point.
        list_items: The number of records before the restart point, if the file is one JSON list.
        skip: The number of records after the restart point that have been read.
        anchor: An anchor at or before the restart point.
        table_state: The `state_dict` of a streamed hub set, with which the datasets library skips whole shards.
    """

    file: int = 0
    offset: int = 0
    line: int = 1
    list_items: int = 0
    skip: int = 0
    anchor: Anchor = Anchor()
    table_state: dict[str, Any] | None = None


START = ReadPosition()


class Cursor:
    """The position in one file while it is read. files.py adds the anchors, and the format's reader advances it."""

    def __init__(self, start: ReadPosition = START) -> None:
        self.offset = start.offset
        self.line = start.line
        self.list_items = start.list_items
        self.records_since = 0  # Those that `start` skips are read again, and so are counted again.
        self.anchors = deque([start.anchor])

    def advance(self, offset: int, line: int, list_items: int = 0) -> None:
        """Notes a restart point."""
        self.offset = offset
        self.line = line
        self.list_items = list_items
        self.records_since = 0
        # A piece of plain text is read with a margin of the text before it, which the first anchor has to reach.
        while len(self.anchors) > 1 and self.anchors[1].character <= offset - PIECE_MARGIN:
            self.anchors.popleft()

    def position(self, file: int) -> ReadPosition:
        """Returns the position of the next record, given the index of this file in its source."""
        return ReadPosition(file, self.offset, self.line, self.list_items, self.records_since, self.anchors[0])
