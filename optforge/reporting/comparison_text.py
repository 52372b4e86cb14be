"""A comparison as rows: for the terminal, for the page and for a CSV file."""

import sys
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from optforge.reporting.comparison import Comparison, Entry
from optforge.reporting.console import labelled, size

_METRICS = ("tokens_per_s", "step_time_ms", "mfu", "peak_memory_bytes", "loss", "val_loss", "warmup_s")
LEGEND = "Ratios are to the baseline (*), the plainest recipe. A shared rank (=) is a tie within the measured spread."


def table_of(comparison: Comparison) -> tuple[list[str], list[list[Any]]]:
    """Every job, with its figures as numbers."""
    metrics = list(dict.fromkeys([comparison.objective, comparison.speed, *_METRICS, f"spread.{comparison.speed}"]))
    columns = ["rank", "tied", *comparison.keys, "status", *metrics, "speed_up", "memory_ratio", "loss_distance"]
    rows = [
        [
            *(entry.rank, entry.tied, *entry.settings.values(), entry.results["status"], *(entry[m] for m in metrics)),
            *(comparison.ratio(entry, metric) for metric in (comparison.speed, "peak_memory_bytes")),
            *(comparison.loss_distance(entry), entry is comparison.baseline, entry.reason),
            *(entry.command, str(entry.file.parent)),
        ]
        for entry in (*comparison.finished, *comparison.unfinished)
    ]
    return [*columns, "baseline", "reason", "command", "folder"], rows


def shown_table(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """The jobs that finished, as text. Columns with nothing in them are left out."""

    def column(read: Callable[[Entry], float | None], show: Callable[[float], str]) -> list[str]:
        return ["" if (value := read(entry)) is None else show(value) for entry in comparison.finished]

    def metric(name: str) -> list[str]:
        return column(lambda entry: entry[name], labelled(name)[1])

    columns = {"rank": [rank_of(entry, comparison) for entry in comparison.finished]}
    for key in comparison.keys:
        columns[key] = [printable(entry.settings[key]) for entry in comparison.finished]
    if not comparison.keys:
        columns["folder"] = [printable(entry.label) for entry in comparison.finished]
    figures = {
        labelled(comparison.speed)[0]: metric(comparison.speed),
        "spread": column(lambda entry: entry[f"spread.{comparison.speed}"], "±{:,.0f}".format),
        "speed-up": column(lambda entry: comparison.ratio(entry, comparison.speed), "{:.2f}x".format),
        "memory": column(lambda entry: entry["peak_memory_bytes"], size),
        "of base": column(lambda entry: comparison.ratio(entry, "peak_memory_bytes"), "{:.2f}x".format),
        "loss": metric("loss"),
        "from base": column(comparison.loss_distance, "{:+.4f}".format),
        "warm-up": metric("warmup_s"),
    }
    if comparison.objective not in (comparison.speed, "peak_memory_bytes", "loss", "warmup_s"):
        columns[labelled(comparison.objective)[0]] = metric(comparison.objective)
    kept = {name: cells for name, cells in (columns | figures).items() if any(cells)}
    return list(kept), [list(row) for row in zip(*kept.values(), strict=True)]


def rank_of(entry: Entry, comparison: Comparison) -> str:
    return f"{entry.rank or ''}{'=' if entry.tied else ''}{'*' if entry is comparison.baseline else ''}"


def printable(text: str) -> str:
    """Control characters would act on a terminal, and are not allowed in an SVG."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_comparison(comparison: Comparison) -> None:
    headers, rows = shown_table(comparison)
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for column in table.columns[1 + max(1, len(comparison.keys)) :]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    console = Console(highlight=False, markup=False, emoji=False, width=10_000)  # a cut cell would hide a setting
    if rows:
        console.print(table)
        print(LEGEND)
    for entry in comparison.unfinished:
        print(printable(f"{entry.results['status']}: {entry.label}: {entry.reason}"))
    for note in comparison.notes:
        print(printable(note))
    sys.stdout.flush()


def winner_lines(comparison: Comparison) -> list[str]:
    if not (winner := comparison.winner):
        return ["No job is ranked." if comparison.finished else "No job succeeded."]
    tie = ", and the plainest of those that tie" if winner.tied else ""
    return [f"Best by {labelled(comparison.objective)[0]}{tie}:", printable(winner.command)]
