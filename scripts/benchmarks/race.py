"""Runs contenders in fresh processes, interleaved, and compares them round by round."""

import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.contenders import Work


@dataclass(frozen=True)
class Entry:
    name: str
    overrides: tuple[str, ...] = ()
    work: Work | None = None  # in place of the race's own


@dataclass(frozen=True)
class Target:
    what: str
    value: float
    bound: float
    at_most: bool = False
    extremes: tuple[float, float] | None = None  # of the rounds whose median the value is

    def row(self) -> tuple[str, ...]:
        met = self.value <= self.bound if self.at_most else self.value >= self.bound
        value = f"{self.value:,.3g}" if self.value < 1e3 else f"{self.value:,.0f}"
        if self.extremes:
            value += " ({:.3g} to {:.3g})".format(*self.extremes)
        return (
            self.what,
            value,
            f"{'<=' if self.at_most else '>='} {self.bound:,g}",
            "met" if met else "MISSED",
        )


@dataclass
class Race:
    title: str
    work: Work
    entries: Mapping[str, Entry]
    environment: Mapping[str, str] = field(default_factory=dict)
    rounds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def run(self, rounds: int) -> "Race":
        labels = list(self.entries)
        for number in range(rounds):
            for label in labels[number % len(labels) :] + labels[: number % len(labels)]:
                self.rounds.setdefault(label, []).append(self._once(self.entries[label]))
            print(f"{self.title}: round {number + 1} of {rounds}", file=sys.stderr, flush=True)
        self._check_agreement()
        return self

    def median(self, label: str, key: str = "tokens_per_s") -> float:
        return statistics.median(figures[key] for figures in self.rounds[label])

    def ratio(self, label: str, other: str, key: str = "tokens_per_s") -> float:
        """The median of the rounds' own ratios, so that a slow spell of the machine hits both sides."""
        return statistics.median(self._ratios(label, other, key))

    def target(self, what: str, label: str, other: str, bound: float) -> Target:
        """For a ratio of speeds, with its range."""
        ratios = self._ratios(label, other, "tokens_per_s")
        return Target(what, statistics.median(ratios), bound, extremes=(min(ratios), max(ratios)))

    def _ratios(self, label: str, other: str, key: str) -> list[float]:
        return [own[key] / theirs[key] for own, theirs in zip(self.rounds[label], self.rounds[other], strict=True)]

    def fastest(self, labels: Sequence[str]) -> str:
        return max(labels, key=self.median)

    def table(self) -> str:
        rows = [(self.title, "tokens/s", "range", "tensor peak", "process peak", "warm-up")]
        for label, rounds in self.rounds.items():
            speeds = [figures["tokens_per_s"] for figures in rounds]
            memory = [
                f"{self.median(label, key) / 2**30:.2f} GiB" if key in rounds[0] else ""
                for key in ("peak_bytes", "rss_bytes")
            ]
            spread = f"{min(speeds):,.0f} to {max(speeds):,.0f}"
            rows.append(
                (label, f"{self.median(label):,.0f}", spread, *memory, f"{self.median(label, 'warmup_s'):.1f} s")
            )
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
        tolerance = 0 if self.work.decodes else 2e-2 if self.work.half else 1e-3
        first, *_ = self.rounds
        wanted = self.rounds[first][0]["check"]
        for label, rounds in self.rounds.items():
            for figures in rounds:
                if not all(
                    math.isclose(a, b, rel_tol=tolerance) for a, b in zip(figures["check"], wanted, strict=True)
                ):
                    raise SystemExit(f"{self.title}: {label} gave {figures['check'][:8]} and {first} {wanted[:8]}.")


def markdown(rows: Sequence[Sequence[str]]) -> str:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|" + "|".join("-" * (width + 2) for width in widths) + "|", *lines[1:]]) + "\n"
