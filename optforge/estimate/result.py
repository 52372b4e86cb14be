"""What an estimate says."""

from dataclasses import dataclass, field
from typing import Any, Literal

from optforge.reporting.console import size

Verdict = Literal["fits", "tight", "does not fit"]
ROLES = ("parameters", "gradients", "optimizer_state", "activations", "temporaries", "communication")


@dataclass(frozen=True)
class RankMemory:
    ranks: str  # those that it stands for, as "0" or "0-7"
    peak_active_bytes: int
    peak_reserved_bytes: int
    host_bytes: int  # that offloading keeps in the host's memory
    verdict: Verdict
    breakdown: dict[str, int]  # at the peak
    largest_modules: dict[str, int]
    history: list[tuple[float, dict[str, int]]] = field(repr=False)  # milliseconds, and the breakdown then


@dataclass(frozen=True)
class Estimate:
    """The memory figures are those of the fullest rank. Printing it gives the report."""

    peak_active_bytes: int
    peak_reserved_bytes: int
    step_time_ms: float
    verdict: Verdict
    context_bytes: int
    capacity_bytes: int
    breakdown: dict[str, int]
    largest_modules: dict[str, int]
    host_bytes: int
    ranks: tuple[RankMemory, ...]
    tokens_per_s: float
    mfu: float
    bound: Literal["compute", "memory", "host", "network"]
    time_breakdown_ms: dict[str, float]
    hardware: str
    mode: str
    notes: tuple[str, ...]
    likely_error: dict[str, float] | None = None  # relative, of the step time and the memory

    def as_dict(self) -> dict[str, Any]:
        ranks = [{key: value for key, value in vars(rank).items() if key != "history"} for rank in self.ranks]
        return {**vars(self), "ranks": ranks, "notes": list(self.notes)}

    def __str__(self) -> str:
        needed = self.peak_reserved_bytes + self.context_bytes
        context = f", with {size(self.context_bytes)} for the CUDA context" if self.context_bytes else ""
        rows = [("peak active", size(self.peak_active_bytes))]
        rows += [(f"  {role.replace('_', ' ')}", size(self.breakdown[role])) for role in ROLES if self.breakdown[role]]
        rows += [("peak reserved", size(self.peak_reserved_bytes))] if self.context_bytes else []
        rows += [("host memory for each rank", size(self.host_bytes))] if self.host_bytes else []
        rows += [(f"peak active, rank {r.ranks}", size(r.peak_active_bytes)) for r in self.ranks if len(self.ranks) > 1]
        rows += [("step time", f"{self.step_time_ms:,.1f} ms")]
        rows += [(f"  {name}", f"{ms:,.1f} ms") for name, ms in self.time_breakdown_ms.items() if ms >= 0.05]
        rows += [("tokens/s", f"{self.tokens_per_s:,.0f}"), ("MFU", f"{self.mfu:.1%}")]
        largest = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in list(self.largest_modules.items())[:3])
        lines = [*(f"{label:26}{value:>13}" for label, value in rows), "", f"Largest at the peak: {largest}."]
        lines.append(f"The step is bound by {'the ' if self.bound in ('host', 'network') else ''}{self.bound}.")
        verdict = f"{self.verdict.upper()} on {self.hardware}: {size(needed)} of {size(self.capacity_bytes)}{context}."
        return "\n".join([*lines, *self.notes, verdict])
