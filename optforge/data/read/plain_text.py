"""Cuts running text into pieces, so that memory does not grow with a file's length.

A piece carries a margin of the text on each side of it. The tokenizer reads the margins too, and so the tokens of the
pieces together are those of the uncut text (see `TextPiece`).
"""

import re
from collections.abc import Iterable, Iterator

from optforge.data.notes import Notes
from optforge.data.read import files
from optforge.data.read.files import File
from optforge.data.read.position import Cursor
from optforge.interface import PIECE_MARGIN, TextPiece

PIECE_LENGTH = 2**16  # characters, where pieces are not shuffled

# The end of a paragraph, of a line and of a word. A stream shuffles its pieces, so the first of these is the best cut.
_CUTS = [re.compile(rf".*\S(?={following})", re.DOTALL) for following in (r"\n\n", r"\n", " ")]
_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:')


def read_pieces(
    file: File, encoding: str | None, length: int | None, notes: Notes, cursor: Cursor
) -> Iterator[TextPiece]:
    """Yields a plain text file from the cursor on, in pieces of at most `length` characters."""
    lookback = min(cursor.offset, PIECE_MARGIN)
    chunks = files.read_chunks(file, encoding, cursor, lookback)
    for piece in cut_into_pieces(chunks, length, start=lookback):
        # These notes name no file, since copies of a text share their entry in the cache.
        if piece.starts_document and _JSON_RECORD.match(piece.text):
            notes.remark("A file looks like JSON, but is learned as raw text. For records, end its name in .jsonl.", "")
        notes.check_accents(piece.text, "")
        yield piece
        cursor.advance(cursor.offset + len(piece.text), cursor.line + piece.text.count("\n"))


def cut_into_pieces(chunks: Iterable[str], length: int | None = None, start: int = 0) -> Iterator[TextPiece]:
    """Cuts one document, which comes in chunks of any size. The text before `start` only serves as a margin.

    A piece has at most `length` characters, by default `PIECE_LENGTH`.
    """
    length = length or PIECE_LENGTH
    unread = iter(chunks)
    text = ""
    while True:
        # The buffer has to hold one piece with both of its margins.
        while len(text) <= start + length + PIECE_MARGIN:
            chunk = next(unread, None)
            if chunk is None:
                break
            done = max(0, start - PIECE_MARGIN)
            text = text[done:] + chunk
            start -= done
        if start >= len(text):
            return
        stop = _end_of_piece(text, start, length)
        yield TextPiece(text[max(0, start - PIECE_MARGIN) : start], text[start:stop], text[stop : stop + PIECE_MARGIN])
        start = stop


def _end_of_piece(text: str, start: int, length: int) -> int:
    """Returns the best cut in the second half of a full piece. A stream's stored position depends on this rule."""
    if len(text) - start <= length:
        return len(text)
    for cut in _CUTS:
        found = cut.match(text, start + length // 2, start + length)
        if found:
            return found.end()
    return start + length
