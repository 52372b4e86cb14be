"""Races contenders against each other, and prints figures as Markdown tables.

A machine's speed drifts, so only interleaved ratios can be trusted. A race runs each contender once a round, in a fresh
process and in an order that rotates, and a ratio is the median of the rounds' own ratios. The contenders also have to
agree on their losses or tokens, so that none wins by doing less.
"""

import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.contenders import Work


@dataclass(frozen=True)
class Entry:
    """A contender of contenders.py, with the overrides of its recipe. Its `work` replaces the race's own."""

    name: str
    overrides: tuple[str, ...] = ()
    work: Work | None = None


@dataclass(frozen=True)
class Target:
    """A measured `value` that has to reach `bound`, or with `at_most` to stay under it.

    `extremes` are the lowest and the highest of the rounds whose median the value is.
    """

    what: str
    value: float
    bound: float
    at_most: bool = False
    extremes: tuple[float, float] | None = None

    @property
    def is_met(self) -> bool:
        return self.value <= self.bound if self.at_most else self.value >= self.bound

    def row(self) -> tuple[str, ...]:
        """Returns its cells in `target_table`."""
        value = f"{self.value:,.3g}" if self.value < 1e3 else f"{self.value:,.0f}"
        if self.extremes:
            lowest, highest = self.extremes
            value += f" ({lowest:.3g} to {highest:.3g})"
        relation = "<=" if self.at_most else ">="
        return self.what, value, f"{relation} {self.bound:,g}", "met" if self.is_met else "MISSED"


@dataclass
class Race:
    """Several `entries`, by their labels, on one workload. `rounds` collects each one's figures."""

    title: str
    work: Work
    entries: Mapping[str, Entry]
    environment: Mapping[str, str] = field(default_factory=dict)
    rounds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def run(self, rounds: int) -> "Race":
        """Runs every entry `rounds` times, checks that they agree, and prints their table."""
        labels = list(self.entries)
        for number in range(rounds):
            first = number % len(labels)
            for label in labels[first:] + labels[:first]:
                self.rounds.setdefault(label, []).append(self._once(self.entries[label]))
            print(f"{self.title}: round {number + 1} of {rounds}", file=sys.stderr, flush=True)
        self._check_agreement()
        print(self.table(), flush=True)
        return self

    def median(self, label: str, key: str = "tokens_per_s") -> float:
        """Returns the median of one entry's figure over the rounds."""
        return statistics.median(figures[key] for figures in self.rounds[label])

    def ratio(self, label: str, other: str, key: str = "tokens_per_s") -> float:
        """Returns the median of the rounds' own ratios, so that a slow spell of the machine hits both sides."""
        return statistics.median(self._ratios(label, other, key))

    def target(self, what: str, label: str, other: str, bound: float) -> Target:
        """Returns a target for the speed of `label` over that of `other`, with its range."""
        ratios = self._ratios(label, other, "tokens_per_s")
        return Target(what, statistics.median(ratios), bound, extremes=(min(ratios), max(ratios)))

    def _ratios(self, label: str, other: str, key: str) -> list[float]:
        return [own[key] / theirs[key] for own, theirs in zip(self.rounds[label], self.rounds[other], strict=True)]

    def fastest(self, labels: Sequence[str]) -> str:
        """Returns the one of `labels` with the highest median speed."""
        return max(labels, key=self.median)

    def table(self) -> str:
        """Returns each entry's speed, memory and warm-up as a Markdown table."""
        rows = [(self.title, "tokens/s", "range", "tensor peak", "process peak", "warm-up")]
        for label, rounds in self.rounds.items():
            speeds = [figures["tokens_per_s"] for figures in rounds]
            row = [label, f"{self.median(label):,.0f}", f"{min(speeds):,.0f} to {max(speeds):,.0f}"]
            for key in ("peak_bytes", "rss_bytes"):
                row.append(f"{self.median(label, key) / 2**30:.2f} GiB" if key in rounds[0] else "")
            row.append(f"{self.median(label, 'warmup_s'):.1f} s")
            rows.append(tuple(row))
        return markdown(rows)

    def _once(self, entry: Entry) -> dict[str, Any]:
        arguments = [json.dumps(asdict(entry.work or self.work)), entry.name, *entry.overrides]
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.contenders", *arguments],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **self.environment},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{entry.name} failed in '{self.title}':\n{done.stderr[-3000:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def _check_agreement(self) -> None:
        if self.work.decodes:
            tolerance = 0.0  # The figures to check are tokens.
        elif self.work.half:
            tolerance = 2e-2
        else:
            tolerance = 1e-3
        first, *_ = self.rounds
        wanted = self.rounds[first][0]["check"]
        for label, rounds in self.rounds.items():
            for figures in rounds:
                pairs = zip(figures["check"], wanted, strict=True)
                if not all(math.isclose(found, expected, rel_tol=tolerance) for found, expected in pairs):
                    raise SystemExit(f"{self.title}: {label} gave {figures['check'][:8]} and {first} {wanted[:8]}.")


def entries_named(*names: str) -> dict[str, Entry]:
    """Returns entries that have no overrides, each labelled with its name."""
    return {name: Entry(name) for name in names}


def target_table(targets: Iterable[Target]) -> str:
    """Returns a Markdown table that says of each target whether it was met."""
    return markdown([("target", "measured", "must be", "result"), *(target.row() for target in targets)])


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Returns an aligned table whose first row is its header. A column with nothing under its header is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(len(cell) for cell in column) for column in columns]
    lines = []
    for row in zip(*columns, strict=True):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    rule = "|".join("-" * (width + 2) for width in widths)
    lines.insert(1, f"|{rule}|")
    return "\n".join(lines) + "\n"
