"""A picture of what fills a rank's memory during one step."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from optforge.reporting.picture_style import BLUE, DPI, FURTHEST_LIMIT, GREEN, ORANGE, RED, STYLE, memory_unit

# The roles of memory, from the bottom of the stack to its top.
_COLORS = {
    "parameters": BLUE,
    "optimizer_state": "#8fc1d4",
    "gradients": ORANGE,
    "activations": GREEN,
    "communication": "#8e6bb0",
    "temporaries": "#b9bec4",
}


def draw_memory(history: Sequence[tuple[float, dict[str, int]]], room: int, title: str, folder: Path) -> Path:
    """Writes memory.png in `folder`, and returns its path.

    Args:
        history: Times in ms, each with the bytes that are held from then on, by their role.
        room: The bytes that the device leaves for tensors.
        title: The picture's title.
        folder: The job's output folder.
    """
    times = [ms for ms, _ in history]
    holdings = [held for _, held in history]
    totals = [sum(held.values()) for held in holdings]
    peak = max(totals)
    peak_ms = times[totals.index(peak)]
    unit = memory_unit(peak)
    roles = [role for role in _COLORS if any(held[role] for held in holdings)]

    path = folder / "memory.png"
    with rc_context(STYLE):
        figure = Figure(figsize=(9, 4.2))
        axes = figure.subplots()
        layers = [[held[role] / unit.nbytes for held in holdings] for role in roles]
        labels = [role.replace("_", " ") for role in roles]
        colors = [_COLORS[role] for role in roles]
        axes.stackplot(times, *layers, labels=labels, colors=colors, step="post", lw=0)
        peak_label = f"peak, {peak / unit.nbytes:,.1f} {unit.name}"
        axes.plot(peak_ms, peak / unit.nbytes, "v", color="0.2", ms=5, label=peak_label)

        highest = peak
        if room < FURTHEST_LIMIT * peak:
            axes.axhline(room / unit.nbytes, color=RED, ls="--", lw=1, label="room on the device")
            highest = max(peak, room)
        axes.set(title=title, xlabel="ms", ylabel=unit.name, xlim=(0, times[-1] or 1))
        axes.set_ylim(0, 1.06 * highest / unit.nbytes)
        figure.legend(loc="outside right upper", reverse=True)
        figure.savefig(path, dpi=DPI)
    return path
