"""A picture of what fills a rank's memory during one step."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from optforge.reporting.charts import STYLE

_COLORS = {
    "parameters": "#2a7f9e",
    "optimizer_state": "#8fc1d4",
    "gradients": "#d9822b",
    "activations": "#5a9b4f",
    "communication": "#8e6bb0",
    "temporaries": "#b9bec4",
}


def draw_memory(history: Sequence[tuple[float, dict[str, int]]], room: int, title: str, folder: Path) -> Path:
    """`room` is what the device leaves for tensors."""
    times = [ms for ms, _ in history]
    peak_ms, peak = max(((ms, sum(held.values())) for ms, held in history), key=lambda point: point[1])
    unit, name = (2**30, "GiB") if peak > 2**31 else (2**20, "MiB")
    roles = [role for role in _COLORS if any(held[role] for _, held in history)]
    with rc_context(STYLE):
        figure = Figure(figsize=(9, 4.2))
        axes = figure.subplots()
        layers = [[held[role] / unit for _, held in history] for role in roles]
        labels, colors = [role.replace("_", " ") for role in roles], [_COLORS[role] for role in roles]
        axes.stackplot(times, *layers, labels=labels, colors=colors, step="post", lw=0)
        axes.plot(peak_ms, peak / unit, "v", color="0.2", ms=5, label=f"peak, {peak / unit:,.1f} {name}")
        shows_room = room < 1.6 * peak
        if shows_room:
            axes.axhline(room / unit, color="#c0392b", ls="--", lw=1, label="room on the device")
        axes.set(title=title, xlabel="ms", ylabel=name, xlim=(0, times[-1] or 1))
        axes.set_ylim(0, 1.06 * max(peak, room * shows_room) / unit)
        figure.legend(loc="outside right upper", reverse=True)
        figure.savefig(folder / "memory.png", dpi=110)
    return folder / "memory.png"
