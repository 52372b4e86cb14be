"""A comparison as rows: for the terminal, for the page and for a CSV file."""

import sys
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from optforge.reporting.comparison import Comparison, Entry
from optforge.reporting.console import labelled

_METRICS = ("tokens_per_s", "step_time_ms", "mfu", "peak_memory_bytes", "loss", "val_loss", "warmup_s")
LEGEND = "Ratios are to the baseline (*), the plainest recipe. A shared rank (=) is a tie within the measured spread."


def table_of(comparison: Comparison) -> tuple[list[str], list[list[Any]]]:
    """Returns the column names and the rows of every job, with the figures as numbers, for a CSV file or W&B."""
    metrics = list(dict.fromkeys([comparison.objective, comparison.speed, *_METRICS, f"spread.{comparison.speed}"]))
    columns = [
        "rank",
        "tied",
        *comparison.keys,
        "status",
        *metrics,
        "speed_up",
        "memory_ratio",
        "loss_distance",
        "baseline",
        "reason",
        "command",
        "folder",
    ]
    rows = []
    for entry in (*comparison.finished, *comparison.unfinished):
        row = [
            entry.rank,
            entry.tied,
            *entry.settings.values(),
            entry.results["status"],
            *(entry[metric] for metric in metrics),
            comparison.ratio(entry, comparison.speed),
            comparison.ratio(entry, "peak_memory_bytes"),
            comparison.loss_distance(entry),
            entry is comparison.baseline,
            entry.reason,
            entry.command,
            str(entry.file.parent),
        ]
        rows.append(row)
    return columns, rows


def shown_table(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """Returns the headers and the rows of the finished jobs, as text for people. Empty columns are left out."""
    entries = comparison.finished
    columns = {"rank": [_rank_text(entry, comparison) for entry in entries]}
    for key in comparison.keys:
        columns[key] = [printable(entry.settings[key]) for entry in entries]
    if not comparison.keys:
        columns["folder"] = [printable(entry.label) for entry in entries]

    speed = comparison.speed
    if comparison.objective not in (speed, "peak_memory_bytes", "loss", "warmup_s"):
        columns[labelled(comparison.objective).label] = _metric_cells(entries, comparison.objective)
    columns[labelled(speed).label] = _metric_cells(entries, speed)
    columns["spread"] = _cells([entry[f"spread.{speed}"] for entry in entries], "±{:,.0f}".format)
    columns["speed-up"] = _cells([comparison.ratio(entry, speed) for entry in entries], "{:.2f}x".format)
    columns["memory"] = _metric_cells(entries, "peak_memory_bytes")
    columns["of base"] = _cells([comparison.ratio(entry, "peak_memory_bytes") for entry in entries], "{:.2f}x".format)
    columns["loss"] = _metric_cells(entries, "loss")
    columns["from base"] = _cells([comparison.loss_distance(entry) for entry in entries], "{:+.4f}".format)
    columns["warm-up"] = _metric_cells(entries, "warmup_s")

    filled = {header: cells for header, cells in columns.items() if any(cells)}
    rows = [list(row) for row in zip(*filled.values(), strict=True)]
    return list(filled), rows


def first_figure_column(comparison: Comparison) -> int:
    """Returns the index in `shown_table` of the first figure, which follows the rank and the settings or the folder."""
    return 1 + max(1, len(comparison.keys))


def _metric_cells(entries: list[Entry], metric: str) -> list[str]:
    return _cells([entry[metric] for entry in entries], labelled(metric).show)


def _cells(values: list[float | None], show: Callable[[float], str]) -> list[str]:
    return ["" if value is None else show(value) for value in values]


def _rank_text(entry: Entry, comparison: Comparison) -> str:
    """Returns the rank with the marks that `LEGEND` explains, as in "2=*"."""
    text = str(entry.rank or "")
    if entry.tied:
        text += "="
    if entry is comparison.baseline:
        text += "*"
    return text


def printable(text: str) -> str:
    """Replaces control characters by their escapes. They would act on a terminal, and are not allowed in an SVG."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_comparison(comparison: Comparison) -> None:
    """Prints the table, then the jobs that did not finish, and then the notes."""
    headers, rows = shown_table(comparison)
    if rows:
        table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
        for column in table.columns[first_figure_column(comparison) :]:
            column.justify = "right"
        for row in rows:
            table.add_row(*row)
        # The width has no practical limit, because a cell that was shortened would hide a setting.
        Console(highlight=False, markup=False, emoji=False, width=10_000).print(table)
        print(LEGEND)
    for entry in comparison.unfinished:
        print(printable(f"{entry.results['status']}: {entry.label}: {entry.reason}"))
    for note in comparison.notes:
        print(printable(note))
    sys.stdout.flush()


def winner_lines(comparison: Comparison) -> list[str]:
    """Returns the verdict, followed by the winner's command if there is a winner."""
    winner = comparison.winner
    if winner is None:
        return ["No job is ranked." if comparison.finished else "No job succeeded."]
    tie = ", and the plainest of those that tie" if winner.tied else ""
    return [f"Best by {labelled(comparison.objective).label}{tie}:", printable(winner.command)]
