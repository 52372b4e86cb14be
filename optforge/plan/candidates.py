"""What a plan says."""

from dataclasses import asdict, dataclass, field
from typing import Any

from optforge.estimate.result import Estimate
from optforge.plan.measure import Measurement
from optforge.recipe.recipe import Recipe, overrides_of
from optforge.reporting.console import size
from optforge.verify.verdict import Verdict


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    ranks: int
    estimate: Estimate = field(repr=False)
    compile_s: float
    measured: Measurement | None = None

    @property
    def overrides(self) -> list[str]:
        return overrides_of(self.recipe)

    @property
    def needed_bytes(self) -> int:
        return self.estimate.peak_reserved_bytes + self.estimate.context_bytes

    def run_s(self, steps: int) -> float:
        """By measurement, if there is one."""
        if self.measured and self.measured.status == "ok":
            return steps * self.measured.step_time_ms / 1e3 + (self.measured.warmup_s if self.compile_s else 0)
        return steps * self.estimate.step_time_ms / 1e3 + self.compile_s

    def as_dict(self) -> dict[str, Any]:
        keys = ("step_time_ms", "tokens_per_s", "mfu", "peak_active_bytes", "peak_reserved_bytes", "verdict", "bound")
        figures = {key: getattr(self.estimate, key) for key in keys} | {"compile_s": self.compile_s}
        measured = {"measured": asdict(self.measured)} if self.measured else {}
        return {"overrides": self.overrides, "ranks": self.ranks, **figures, **measured}


@dataclass(frozen=True)
class GpuChoice:
    """The fewest GPUs of one kind that the workload fits on."""

    hardware: str
    best: Candidate | None
    largest_batch: int | None  # that those GPUs run at once, with no accumulation
    hours: float | None
    cost: float | None
    note: str

    def as_dict(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key != "best"}
        return {**own, "fits": self.best is not None, **(self.best.as_dict() if self.best else {})}


@dataclass(frozen=True)
class Plan:
    """Printing it gives the report."""

    candidates: tuple[Candidate, ...] = ()  # those that fit, best first
    why: str = ""  # the first wins, or else what is missing and what would help
    notes: tuple[str, ...] = ()
    others: tuple[Candidate, ...] = field(default=(), repr=False)  # estimated too, but slower, too large or failed
    verdict: Verdict | None = field(default=None, repr=False)  # of verify, on a winner that was measured
    gpus: tuple[GpuChoice, ...] = ()  # with hardware="all"

    @property
    def best(self) -> Candidate | None:
        return self.candidates[0] if self.candidates else None

    def as_dict(self) -> dict[str, Any]:
        found = {"candidates": [each.as_dict() for each in self.candidates], "why": self.why, "notes": list(self.notes)}
        found["others"] = [each.as_dict() for each in self.others]
        return found | ({"gpus": [gpu.as_dict() for gpu in self.gpus]} if self.gpus else {})

    def __str__(self) -> str:
        table = _gpu_table(self.gpus) if self.gpus else _recipe_table(self.candidates)
        verified = [f"verify: {self.verdict.summary()}"] if self.verdict is not None else []
        return "\n".join([*([*table, ""] if table else []), self.why, *self.notes, *verified])


def _recipe_table(candidates: tuple[Candidate, ...]) -> list[str]:
    rows = [("", "step", "tokens/s", "memory", "compile", "measured step", "measured memory", "recipe")]
    for place, each in enumerate(candidates, 1):
        found, real = each.estimate, each.measured
        predicted = (f"{found.step_time_ms:,.1f} ms", f"{found.tokens_per_s:,.0f}", size(each.needed_bytes))
        measured = (f"{real.step_time_ms:,.1f} ms", size(real.peak_reserved_bytes)) if real else ("", "")
        compiling = f"{each.compile_s:.0f} s" if each.compile_s else ""
        rows.append((str(place), *predicted, compiling, *measured, " ".join(each.overrides)))
    return _aligned(rows) if candidates else []


def _gpu_table(gpus: tuple[GpuChoice, ...]) -> list[str]:
    rows = [("GPU", "fits", "fewest", "largest batch", "tokens/s", "hours", "cost", "recipe")]
    for gpu in gpus:
        if gpu.best is None:
            rows.append((gpu.hardware, "no", "", "", "", "", "", gpu.note))
            continue
        counts = (str(gpu.best.ranks), f"{gpu.largest_batch or ''}", f"{gpu.best.estimate.tokens_per_s:,.0f}")
        spent = (f"{gpu.hours:,.2f}", "" if gpu.cost is None else f"{gpu.cost:,.2f}")
        note = f" ({gpu.note})" if gpu.note else ""
        rows.append((gpu.hardware, "yes", *counts, *spent, " ".join(gpu.best.overrides) + note))
    return _aligned(rows)


def _aligned(rows: list[Any]) -> list[str]:
    """Empty columns are left out, and the last is not padded."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [*(max(map(len, column)) for column in columns[:-1]), 0]
    return ["  ".join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True)]
