"""Ranks jobs against each other, from their results."""

import json
import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optforge.recipe.objective import direction, figure, speed_metric
from optforge.recipe.recipe import DEFAULT_OPTIONS, Recipe
from optforge.recipe.schema import unparse

_NOT_COMPARED = ("choices", "logger", "save", "resume", "compare", "export", "objective", "timeout_s", "log_every")
_LOSS_WORTH_A_NOTE = 0.05  # of the baseline's


@dataclass(eq=False)
class Entry:
    file: Path
    results: dict[str, Any]
    settings: dict[str, str] = field(default_factory=dict)  # those in which the jobs differ
    rank: int | None = None
    tied: bool = False

    def __getitem__(self, metric: str) -> float | None:
        return figure(self.results["metrics"], metric) if self.ok else None

    @property
    def ok(self) -> bool:
        return self.results["status"] == "ok"

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items() if value) or str(self.file.parent)

    @property
    def reason(self) -> str:
        return " ".join(str(self.results.get("reason", "")).split())

    @property
    def losses(self) -> list[float]:
        stored = self.results["metrics"].get("losses")
        return [v if type(v) in (int, float) else float("nan") for v in stored] if isinstance(stored, list) else []

    @property
    def command(self) -> str:
        return shlex.join(["python", "-m", "optforge", *map(str, self.results.get("arguments", []))])


@dataclass(frozen=True)
class Effect:
    key: str
    option: str
    speed: float  # over the baseline's option
    memory: float
    paired: bool  # whether from jobs that differ in nothing else


class Comparison:
    def __init__(self, jobs: Sequence[tuple[Path, dict[str, Any]]], objective: str) -> None:
        entries = [Entry(*job) for job in jobs]
        self.keys = _fill_settings(entries)
        self.finished = [entry for entry in entries if entry.ok]
        self.unfinished = [entry for entry in entries if not entry.ok]
        padded = any(speed_metric(entry.results["metrics"]) != "tokens_per_s" for entry in self.finished)
        all_know = all(entry["real_tokens_per_s"] for entry in self.finished)
        self.speed = "real_tokens_per_s" if padded and all_know else "tokens_per_s"
        self.objective = self.speed if objective == "tokens_per_s" else objective
        self.baseline = min(self.finished, key=_departures, default=None)
        self._rank()
        # Of those that tie for first, the one with the fewest moving parts.
        self.winner = min((entry for entry in self.finished if entry.rank == 1), key=_departures, default=None)
        self.notes = list(self._notes())

    def ratio(self, entry: Entry, metric: str) -> float | None:
        value, base = entry[metric], self.baseline[metric] if self.baseline else None
        return value / base if value is not None and base else None

    def loss_distance(self, entry: Entry) -> float | None:
        value, base = entry["loss"], self.baseline["loss"] if self.baseline else None
        return None if value is None or base is None else value - base

    def pareto_front(self) -> list[Entry]:
        """The jobs that no other beats in both speed and memory, by rising memory."""
        front: list[Entry] = []
        for entry in sorted(self.plottable(), key=lambda e: (e["peak_memory_bytes"], -(e[self.speed] or 0))):
            if not front or (entry[self.speed] or 0) > (front[-1][self.speed] or 0):
                front.append(entry)
        return front

    def plottable(self) -> list[Entry]:
        return [entry for entry in self.finished if entry[self.speed] and entry["peak_memory_bytes"]]

    def effects(self) -> Iterator[Effect]:
        entries = self.plottable()
        if self.baseline not in entries:
            return
        for key in self.keys:
            usual = self.baseline.settings[key]
            bases = [entry for entry in entries if entry.settings[key] == usual]
            for option in sorted({entry.settings[key] for entry in entries} - {usual}):
                pairs = [(entry, base) for entry in entries if entry.settings[key] == option for base in bases]
                matched = [(entry, base) for entry, base in pairs if entry.settings == base.settings | {key: option}]
                speed, memory = (
                    statistics.geometric_mean(
                        (entry[name] or 1) / (base[name] or 1) for entry, base in matched or pairs
                    )
                    for name in (self.speed, "peak_memory_bytes")
                )
                yield Effect(key, option, speed, memory, bool(matched))

    def _rank(self) -> None:
        """A job shares the rank of the best one above it from which it differs by no more than either's spread."""
        sign = -1 if direction(self.objective) == "maximize" else 1
        self.finished.sort(key=lambda entry: (entry[self.objective] is None, sign * (entry[self.objective] or 0)))
        leader = None
        for place, entry in enumerate(self.finished, 1):
            if (value := entry[self.objective]) is None:
                break
            spread = max(each[f"spread.{self.objective}"] or 0 for each in (entry, leader or entry))
            if leader and abs(value - (leader[self.objective] or 0)) <= spread:
                entry.rank, entry.tied, leader.tied = leader.rank, True, True
            else:
                entry.rank, leader = place, entry

    def _notes(self) -> Iterator[str]:
        for what, read in _CIRCUMSTANCES.items():
            seen = list(dict.fromkeys(read(entry.results) for entry in self.finished))
            if len(seen) > 1:
                yield f"The jobs differ in {what}, so this is not a comparison of recipes alone: {'; '.join(seen)}."
        if self.finished and not self.winner:
            yield f"No job reports {self.objective}, so none is ranked. Set objective to a metric of this task."
        if self.winner and self.baseline:
            distance = self.loss_distance(self.winner)
            if distance and distance > _LOSS_WORTH_A_NOTE * abs(self.baseline["loss"] or 0):
                yield f"The winner's loss is {distance:.3g} above the baseline's. Check it with task=verify."
            if self.winner["timed_steps"] is not None and (self.winner["timed_steps"] or 0) < 3:
                yield "Too few steps were timed to know their spread. Use steps=10 or more."


def _flattened(node: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(node, Mapping):
        return {prefix[:-1]: node if isinstance(node, str) else json.dumps(node, separators=(",", ":"))}
    return {key: value for name, part in node.items() for key, value in _flattened(part, f"{prefix}{name}.").items()}


def _fill_settings(entries: list[Entry]) -> list[str]:
    """Returns the keys that differ. One that differs only as its group's option does is no setting of its own."""
    configs = [entry.results["config"] for entry in entries]
    choices = [_flattened(c["choices"]) if isinstance(c.get("choices"), Mapping) else {} for c in configs]
    values = [_flattened({key: part for key, part in config.items() if key not in _NOT_COMPARED}) for config in configs]
    keys = [g for g in dict.fromkeys(g for c in choices for g in c) if len({c.get(g) for c in choices}) > 1]
    keys = [group for group in dict.fromkeys(key for config in configs for key in config) if group in keys]
    keys = [group for group in keys if group not in _NOT_COMPARED]
    for key in dict.fromkeys(key for each in values for key in each):
        by_option = defaultdict(set)
        for chosen, each in zip(choices, values, strict=True):
            # The default learning rate is the model's.
            option = chosen.get(key.partition(".")[0]), key == "optimizer.lr" and chosen.get("model")
            by_option[option].add(each.get(key))
        if any(len(seen) > 1 for seen in by_option.values()):
            keys.append(key)
    for entry, chosen, each in zip(entries, choices, values, strict=True):
        entry.settings = {key: (each | chosen).get(key, "") for key in keys}
    return keys


def _departures(entry: Entry) -> tuple[int, int]:
    """How far a job's recipe is from the plainest: in its groups' options, and then in its other keys."""
    config, plainest = _flattened(entry.results["config"]), _flattened(unparse(Recipe()))
    options = [config.get(f"{group}.name", usual) not in (usual, "none") for group, usual in DEFAULT_OPTIONS.items()]
    others = [config.get(key, usual) != usual for key, usual in plainest.items() if not key.endswith(".name")]
    unfused = config.get("fusion.name") == "none"
    return sum(options), -1 if unfused else sum(others)


def _described(*keys: str) -> Callable[[Mapping[str, Any]], str]:
    def read(results: Mapping[str, Any]) -> str:
        flat = _flattened({part: results.get(part, {}) for part in ("config", "system", "applied", "metrics")})
        shown = [f"{key.rpartition('.')[2]}={flat[key]}" for key in keys if flat.get(key, "null") != "null"]
        return " ".join(shown) or "unknown"

    return read


_CIRCUMSTANCES = {
    "model": _described("config.model.kind", "config.model.name", "config.model._target_", "metrics.parameters"),
    "data": _described("config.data.kind", "config.data.path"),
    "batch": _described("config.batch_size", "config.seq_len", "config.image_size"),
    "task or length": _described("config.task", "config.steps", "config.epochs"),
    "hardware": _described("applied.device", "system.device_name"),
}
