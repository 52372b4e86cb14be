"""Finds the header of a CSV or TSV file, above which a title or notes may stand.

The header is known by the names in it: those that the user has given, or else the usual ones. A row of data may hold
such a word too, so a later line is taken only if the lines above it cannot be a table's rows, or it has several names
and they have none.
"""

import csv
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from optforge.data.records.columns import USUAL_NAMES

_LINES_SEARCHED = 100
_LONGEST_HEADER = 2**16  # characters


class Header(NamedTuple):
    lines_above: int
    text: str
    separator: str
    title: str | None  # the first line above it that holds text


def find_header(lines: Iterable[str], tabbed: bool, named: Collection[str]) -> Header:
    """If no line has a known name, it is the first that holds anything."""
    known = {name.strip().casefold() for name in named}
    declared = None
    found = None
    most_names = 0
    widest = 0
    for number, line in enumerate(lines):
        if found and number >= found.lines_above + _LINES_SEARCHED:
            break
        if found is None and line.lower().startswith("sep="):  # Excel's way to name the separator
            declared = line[4:5]
            continue
        separator = declared or _separator_of(line, tabbed)
        cells = [cell for cell in as_heading(_cells(line, separator)) if cell]
        if not cells:
            continue
        names = len((known | USUAL_NAMES).intersection(cells))
        if found is None:
            found = Header(number, line, separator, None)
        elif names > most_names:
            stands_out = len(cells) > widest or (not most_names and (names > 1 or len(cells) == widest == 1))
            if known <= set(cells) and (known or stands_out):
                found = Header(number, line, separator, found.title or found.text)
        if found.lines_above == number and (names > 1 if not known else known <= set(cells)):
            break
        most_names = max(most_names, names) if not known else 0
        widest = max(widest, len(cells))
    return found or Header(0, "", ",", None)


def as_heading(row: Iterable[str]) -> list[str]:
    return [cell.strip('\ufeff" ').casefold() for cell in row]


def _separator_of(line: str, tabbed: bool) -> str:
    if tabbed and "\t" in line:
        return "\t"
    return max("\t,;|" if tabbed else ",;\t|", key=line.count)


def _cells(line: str, separator: str) -> Iterable[str]:
    reader = csv.reader([line[:_LONGEST_HEADER].strip("\r\n")], delimiter=separator, skipinitialspace=True)
    return itertools.chain.from_iterable(reader)
