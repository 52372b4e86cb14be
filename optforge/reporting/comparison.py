"""Ranks jobs against each other, from their results.json files.

After `-m precision=fp32,bf16 checkpointing=none,full`, a comparison finds that `precision` and `checkpointing` are the
settings in which the four jobs differ. The baseline is the job with the plainest recipe, here fp32 with no
checkpointing, and ratios are relative to it. Jobs whose objectives lie within the measured spread of each other share a
rank.

The files may be old, or edited by hand, so any figure may be missing.
"""

import json
import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from optforge.recipe.objective import direction, figure, speed_metric
from optforge.recipe.recipe import DEFAULT_OPTIONS, Recipe
from optforge.recipe.schema import unparse

# These keys of a config have no effect on a job's figures.
_NOT_COMPARED = ("choices", "logger", "save", "resume", "compare", "export", "objective", "timeout_s", "log_every")
_LOSS_WORTH_A_NOTE = 0.05  # This is a share of the baseline's loss.
_FEWEST_STEPS_FOR_A_SPREAD = 3
# What has to be the same in all jobs for a comparison of recipes alone, and where the results say it.
_CIRCUMSTANCES = {
    "model": ("config.model.kind", "config.model.name", "config.model._target_", "metrics.parameters"),
    "data": ("config.data.kind", "config.data.path"),
    "batch": ("config.batch_size", "config.seq_len", "config.image_size"),
    "task or length": ("config.task", "config.steps", "config.epochs"),
    "hardware": ("applied.device", "system.device_name"),
}


@dataclass(eq=False)
class Entry:
    """One job of a comparison. `entry["loss"]` is that metric, or None if the job lacks it or did not finish.

    Attributes:
        file: The job's results.json.
        results: The content of that file.
        settings: The job's value of each setting in which the jobs differ.
        rank: Its place by the objective, from 1. It is None if the job has no figure for the objective.
        tied: Whether it shares that place with another job.
    """

    file: Path
    results: dict[str, Any]
    settings: dict[str, str] = field(default_factory=dict)
    rank: int | None = None
    tied: bool = False

    def __getitem__(self, metric: str) -> float | None:
        return figure(self.results["metrics"], metric) if self.ok else None

    @property
    def ok(self) -> bool:
        """Whether the job finished."""
        return self.results["status"] == "ok"

    @property
    def memory_bytes(self) -> float:
        """The peak memory of its fullest rank, or 0 if that is not known."""
        return self["peak_memory_bytes"] or 0

    @property
    def label(self) -> str:
        """The overrides that set the job apart, or its folder if there are none."""
        overrides = " ".join(f"{key}={value}" for key, value in self.settings.items() if value)
        return overrides or str(self.file.parent)

    @property
    def reason(self) -> str:
        """Why the job did not finish, on one line."""
        return " ".join(str(self.results.get("reason", "")).split())

    @property
    def losses(self) -> list[float]:
        """The loss of each step. One that was not finite is stored as null, and is NaN here."""
        stored = self.results["metrics"].get("losses")
        if not isinstance(stored, list):
            return []
        return [loss if type(loss) in (int, float) else math.nan for loss in stored]

    @property
    def command(self) -> str:
        """The shell command that runs this job again."""
        arguments = [str(argument) for argument in self.results.get("arguments", [])]
        return shlex.join(["python", "-m", "optforge", *arguments])


@dataclass(frozen=True)
class Effect:
    """What it does to change one setting from the baseline's value to another.

    Attributes:
        key: The setting.
        option: Its other value.
        speed: The speed with `option` over that with the baseline's value, as a geometric mean over pairs of jobs.
        memory: The same ratio for the peak memory.
        paired: Whether the jobs of each pair differ in nothing else. If there is no such pair, all pairs count.
    """

    key: str
    option: str
    speed: float
    memory: float
    paired: bool


class Comparison:
    """The ranking of several jobs.

    Args:
        jobs: The path and the content of each job's results.json.
        objective: The metric to rank them by.

    Attributes:
        keys: The settings in which the jobs differ.
        finished: The jobs that finished, from the best to the worst.
        unfinished: The other jobs.
        speed: The metric that stands for speed. It counts only real tokens if any job had padding.
        objective: The metric that they are ranked by.
        baseline: The finished job with the plainest recipe.
        winner: The best job. Of several that tie, it is the one with the plainest recipe.
        notes: Warnings about how far the comparison can be trusted.
    """

    def __init__(self, jobs: Sequence[tuple[Path, dict[str, Any]]], objective: str) -> None:
        entries = [Entry(file, results) for file, results in jobs]
        self.keys = _fill_settings(entries)
        self.finished = [entry for entry in entries if entry.ok]
        self.unfinished = [entry for entry in entries if not entry.ok]

        any_padded = any(speed_metric(entry.results["metrics"]) != "tokens_per_s" for entry in self.finished)
        all_count_real_tokens = all(entry["real_tokens_per_s"] for entry in self.finished)
        self.speed = "real_tokens_per_s" if any_padded and all_count_real_tokens else "tokens_per_s"
        self.objective = self.speed if objective == "tokens_per_s" else objective

        self.baseline = min(self.finished, key=_complexity, default=None)
        self._rank()
        best = [entry for entry in self.finished if entry.rank == 1]
        self.winner = min(best, key=_complexity, default=None)
        self.notes = list(self._notes())

    def speed_of(self, entry: Entry) -> float:
        """Returns a job's speed, or 0 if that is not known."""
        return entry[self.speed] or 0

    def ratio(self, entry: Entry, metric: str) -> float | None:
        """Returns a job's metric over the baseline's, or None if either is missing."""
        value = entry[metric]
        baseline_value = self.baseline[metric] if self.baseline else None
        if value is None or not baseline_value:
            return None
        return value / baseline_value

    def loss_distance(self, entry: Entry) -> float | None:
        """Returns a job's loss less the baseline's, or None if either is missing."""
        loss = entry["loss"]
        baseline_loss = self.baseline["loss"] if self.baseline else None
        if loss is None or baseline_loss is None:
            return None
        return loss - baseline_loss

    def plottable(self) -> list[Entry]:
        """Returns the jobs whose speed and memory are both known."""
        return [entry for entry in self.finished if self.speed_of(entry) and entry.memory_bytes]

    def pareto_front(self) -> list[Entry]:
        """Returns the jobs that no other beats in both speed and memory, by rising memory."""
        front: list[Entry] = []
        for entry in sorted(self.plottable(), key=lambda entry: (entry.memory_bytes, -self.speed_of(entry))):
            if not front or self.speed_of(entry) > self.speed_of(front[-1]):
                front.append(entry)
        return front

    def effects(self) -> Iterator[Effect]:
        """Yields the effect of each value of each setting, apart from the baseline's values."""
        entries = self.plottable()
        if self.baseline is None or self.baseline not in entries:
            return
        for key in self.keys:
            baseline_option = self.baseline.settings[key]
            controls = [entry for entry in entries if entry.settings[key] == baseline_option]
            other_options = {entry.settings[key] for entry in entries} - {baseline_option}
            for option in sorted(other_options):
                changed = [entry for entry in entries if entry.settings[key] == option]
                yield self._effect(key, option, changed, controls)

    def _effect(self, key: str, option: str, changed: list[Entry], controls: list[Entry]) -> Effect:
        all_pairs = [(entry, control) for entry in changed for control in controls]
        matched_pairs = [
            (entry, control) for entry, control in all_pairs if entry.settings == control.settings | {key: option}
        ]
        pairs = matched_pairs or all_pairs
        speed = statistics.geometric_mean(self.speed_of(entry) / self.speed_of(control) for entry, control in pairs)
        memory = statistics.geometric_mean(entry.memory_bytes / control.memory_bytes for entry, control in pairs)
        return Effect(key, option, speed, memory, paired=bool(matched_pairs))

    def _rank(self) -> None:
        """Sorts the finished jobs, and gives each its rank.

        A job ties with the leader of the group above it if they differ by no more than the larger of their spreads. It
        is compared with the leader, not with its neighbour, so that a long chain of small differences is not one tie.
        """
        values = {}
        for entry in self.finished:
            value = entry[self.objective]
            if value is not None:
                values[entry] = value
        ranked = sorted(values, key=values.__getitem__, reverse=direction(self.objective) == "maximize")
        self.finished = ranked + [entry for entry in self.finished if entry not in values]

        spreads = {entry: entry[f"spread.{self.objective}"] or 0 for entry in ranked}
        leader: Entry | None = None
        for place, entry in enumerate(ranked, start=1):
            if leader and abs(values[entry] - values[leader]) <= max(spreads[entry], spreads[leader]):
                entry.rank = leader.rank
                entry.tied = True
                leader.tied = True
            else:
                entry.rank = place
                leader = entry

    def _notes(self) -> Iterator[str]:
        for what, keys in _CIRCUMSTANCES.items():
            seen = _unique(_describe(entry.results, keys) for entry in self.finished)
            if len(seen) > 1:
                yield f"The jobs differ in {what}, so this is not a comparison of recipes alone: {'; '.join(seen)}."
        if self.finished and not self.winner:
            yield f"No job reports {self.objective}, so none is ranked. Set objective to a metric of this task."
        if self.winner and self.baseline:
            distance = self.loss_distance(self.winner)
            if distance and distance > _LOSS_WORTH_A_NOTE * abs(self.baseline["loss"] or 0):
                yield f"The winner's loss is {distance:.3g} above the baseline's. Check it with task=verify."
            timed_steps = self.winner["timed_steps"]
            if timed_steps is not None and timed_steps < _FEWEST_STEPS_FOR_A_SPREAD:
                yield "Too few steps were timed to know their spread. Use steps=10 or more."


class _FlatConfig(NamedTuple):
    choices: dict[str, str]  # It has the option of each group: {"precision": "bf16"}.
    values: dict[str, str]  # It has every compared key: {"optimizer.lr": "0.001"}.

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "_FlatConfig":
        choices = config.get("choices")
        compared = {key: value for key, value in config.items() if key not in _NOT_COMPARED}
        return cls(_flattened(choices) if isinstance(choices, Mapping) else {}, _flattened(compared))


def _fill_settings(entries: list[Entry]) -> list[str]:
    """Sets each entry's `settings`, and returns the keys in which the jobs differ, with the groups first."""
    configs = [entry.results["config"] for entry in entries]
    flat_configs = [_FlatConfig.of(config) for config in configs]

    keys = []
    for group in _unique(key for config in configs for key in config):
        options = {flat.choices.get(group) for flat in flat_configs}
        if len(options) > 1 and group not in _NOT_COMPARED:
            keys.append(group)
    for key in _unique(key for flat in flat_configs for key in flat.values):
        if _differs_by_itself(key, flat_configs):
            keys.append(key)

    for entry, flat in zip(entries, flat_configs, strict=True):
        settings = flat.values | flat.choices
        entry.settings = {key: settings.get(key, "") for key in keys}
    return keys


def _differs_by_itself(key: str, flat_configs: list[_FlatConfig]) -> bool:
    """Returns whether `key` differs between jobs that have the same option of its group.

    `pipeline.chunks` is 1 under 1f1b and 2 under interleaved, but a sweep over those two has only one setting,
    `pipeline`.
    """
    deciding_groups = [key.partition(".")[0]]
    if key == "optimizer.lr":
        deciding_groups.append("model")  # The default learning rate is the model's.
    values_by_options = defaultdict(set)
    for flat in flat_configs:
        options = tuple(flat.choices.get(group) for group in deciding_groups)
        values_by_options[options].add(flat.values.get(key))
    return any(len(values) > 1 for values in values_by_options.values())


def _complexity(entry: Entry) -> tuple[int, int]:
    """Returns how far a job's recipe is from the plainest: its techniques, and then its other changed keys."""
    config = _flattened(entry.results["config"])
    techniques = 0
    for group, default in DEFAULT_OPTIONS.items():
        if config.get(f"{group}.name", default) not in (default, "none"):
            techniques += 1
    if config.get("fusion.name") == "none":
        return techniques, -1  # It is plainer than the default recipe, which has every fusion.
    changed_keys = 0
    for key, default in _flattened(unparse(Recipe())).items():
        if not key.endswith(".name") and config.get(key, default) != default:
            changed_keys += 1
    return techniques, changed_keys


def _describe(results: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Returns the values under these dotted keys of a job's results, as in "batch_size=8 seq_len=128"."""
    flat = _flattened({part: results.get(part, {}) for part in ("config", "system", "applied", "metrics")})
    shown = [f"{key.rpartition('.')[2]}={flat[key]}" for key in keys if flat.get(key, "null") != "null"]
    return " ".join(shown) or "unknown"


def _flattened(node: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Returns the leaves of a nested mapping as text, by their dotted keys: {"a.b": "1"} for {"a": {"b": 1}}."""
    flat = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            flat.update(_flattened(value, f"{key}."))
        elif isinstance(value, str):
            flat[key] = value
        else:
            flat[key] = json.dumps(value, separators=(",", ":"))
    return flat


def _unique(items: Iterable[str]) -> list[str]:
    """Returns each item once, in the order in which they first appear."""
    return list(dict.fromkeys(items))
