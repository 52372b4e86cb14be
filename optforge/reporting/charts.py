"""The pictures of a comparison."""

import warnings
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from optforge.reporting.comparison import Comparison, Entry
from optforge.reporting.comparison_text import printable
from optforge.reporting.console import labelled

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a user's text is a dollar
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_MOST_IN_LEGEND = 20
_LONGEST_LABEL = 60


def draw_charts(comparison: Comparison) -> dict[str, Figure]:
    """Those for which the jobs have figures."""
    warnings.filterwarnings("ignore", "Glyph .* missing from")  # a browser draws the page's text with its own fonts
    with rc_context(STYLE):
        charts = {"speed_memory": _speed_memory, "losses": _losses, "effects": _effects}
        drawn = {name: draw(comparison) for name, draw in charts.items()}
    return {name: figure for name, figure in drawn.items() if figure is not None}


def _speed_memory(comparison: Comparison) -> Figure | None:
    if not (entries := comparison.plottable()):
        return None
    unit, name = (2**30, "GiB") if max(e["peak_memory_bytes"] or 0 for e in entries) > 2**31 else (2**20, "MiB")

    def point(entry: Entry) -> tuple[float, float]:
        return (entry["peak_memory_bytes"] or 0) / unit, entry[comparison.speed] or 0

    figure = Figure(figsize=(9, 4.6))
    axes = figure.subplots()
    front = [point(entry) for entry in comparison.pareto_front()]
    handles = axes.step(*zip(*front, strict=True), where="post", color="0.45", ls="--", lw=1, label="Pareto front")
    for entry in entries:
        number, color = _mark(entry, comparison)
        axes.errorbar(*point(entry), yerr=(entry[f"spread.{comparison.speed}"] or 0) / 2, color=color, lw=1)
        handles += axes.plot(*point(entry), "o", color=color, ms=7, label=_label(entry, comparison))
        axes.annotate(number, point(entry), xytext=(6, 4), textcoords="offset points")
    speed = labelled(comparison.speed)[0]
    axes.set(xlabel=f"peak memory of the fullest rank, {name}", ylabel=speed, title="Speed against memory")
    axes.set_xlim(0, 1.08 * max(point(entry)[0] for entry in entries))
    axes.set_ylim(0, 1.12 * max(point(entry)[1] for entry in entries))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _legend(figure, handles, comparison)
    return figure


def _losses(comparison: Comparison) -> Figure | None:
    if not (entries := [entry for entry in comparison.finished if entry.losses]):
        return None
    figure = Figure(figsize=(9, 5))
    curves, distances = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    base = comparison.baseline.losses if comparison.baseline else []
    handles = []
    for entry in entries:
        style = {"color": _mark(entry, comparison)[1], "lw": 1.1, "marker": "." if len(entry.losses) == 1 else ""}
        handles += curves.plot(range(1, len(entry.losses) + 1), entry.losses, label=_label(entry, comparison), **style)
        apart = [own - other for own, other in zip(entry.losses, base, strict=False)]
        distances.plot(range(1, len(apart) + 1), apart, **style)
    curves.set(ylabel="loss", title="Training loss")
    distances.set(ylabel="less the baseline's", xlabel="step")
    distances.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure, handles, comparison)
    return figure


def _effects(comparison: Comparison) -> Figure | None:
    effects = list(comparison.effects())[::-1]
    if not effects or comparison.baseline is None:
        return None
    figure = Figure(figsize=(9, 1.3 + 0.36 * len(effects)))
    usual = comparison.baseline.settings
    labels = [_short(f"{e.key}: {usual[e.key]} → {e.option}") + ("" if e.paired else " (unpaired)") for e in effects]
    panels = {"speed": [effect.speed for effect in effects], "peak memory": [effect.memory for effect in effects]}
    for axes, (title, ratios) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        colors = ["#2a7f9e" if (ratio > 1) == (title == "speed") else "#d9822b" for ratio in ratios]
        bars = axes.barh(range(len(effects)), [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colors)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
        axes.axvline(1, color="0.2", lw=0.8)
        low, high = min(1, *ratios), max(1, *ratios)
        margin = 0.2 * max(high - low, 0.1)
        axes.set(title=f"Effect on {title}", xlim=(low - margin, high + margin))
        axes.set_yticks(range(len(effects)), labels)
        axes.grid(False, axis="y")
    return figure


def _mark(entry: Entry, comparison: Comparison) -> tuple[str, Any]:
    """The job's row in the table, as a letter or two, and its colour."""
    index = comparison.finished.index(entry)
    letters = (chr(ord("A") + index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)
    return letters, colormaps["tab20"]((2 * index + index // 10) % 20)


def _label(entry: Entry, comparison: Comparison) -> str:
    values = _short(", ".join(value or "-" for value in entry.settings.values()) or entry.label)
    return f"{_mark(entry, comparison)[0]}  {values}{' (baseline)' if entry is comparison.baseline else ''}"


def _legend(figure: Figure, handles: list[Any], comparison: Comparison) -> None:
    title = _short(", ".join(comparison.keys))
    title += f"\nthe best {_MOST_IN_LEGEND}" if len(handles) > _MOST_IN_LEGEND + 1 else ""
    figure.legend(handles=handles[: _MOST_IN_LEGEND + 1], loc="outside right upper", title=title, alignment="left")


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL // 2]}…{text[1 - _LONGEST_LABEL // 2 :]}"
