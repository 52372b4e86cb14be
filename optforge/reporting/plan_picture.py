"""The picture of a plan: every recipe that it estimated, by speed and memory."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from optforge.reporting.charts import STYLE

_MOST_LISTED = 20


class Point(NamedTuple):
    nbytes: int
    tokens_per_s: float
    fits: bool
    label: str  # empty unless the plan lists it
    overrides: str


def draw_plan(points: Sequence[Point], limit: int | None, title: str, folder: Path) -> Path:
    most = max(point.nbytes for point in points)
    unit, name = (2**30, "GiB") if most > 2**31 else (2**20, "MiB")
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.nbytes, -point.tokens_per_s)):
        if point.tokens_per_s > (front[-1].tokens_per_s if front else -math.inf):
            front.append(point)

    def places(chosen: Sequence[Point]) -> tuple[list[float], list[float]]:
        return [point.nbytes / unit for point in chosen], [point.tokens_per_s for point in chosen]

    listed = [point for point in points if point.label][:_MOST_LISTED]
    with rc_context(STYLE):
        figure = Figure(figsize=(9, 4.8 + 0.2 * len(listed)))
        axes = figure.subplots()
        for place, point in enumerate(listed):
            style = {
                "color": colormaps["tab20"](2 * place % 20 + place // 10),
                "ms": 7 if place else 14,
                "zorder": 30 - place,
            }
            axes.plot(*places([point]), "o" if place else "*", label=f"{point.label}  {point.overrides}", **style)
        for fits, marker, label in ((True, "o", "others that fit"), (False, "x", "too large")):
            if rest := [point for point in points if point.fits == fits and point not in listed]:
                axes.plot(*places(rest), marker, color="0.65", ms=4, label=label)
        axes.step(*places(front), where="post", color="0.45", ls="--", lw=1, label="Pareto front")
        if limit and limit < 1.6 * most:
            axes.axvline(limit / unit, color="#c0392b", lw=1, label="memory limit")
        axes.set(title=f"Estimates for {title}", xlabel=f"memory of the fullest rank, {name}", ylabel="tokens/s")
        axes.set_xlim(left=0)
        axes.set_ylim(0, 1.1 * max(point.tokens_per_s for point in points))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        figure.legend(loc="outside lower left")
        figure.savefig(folder / "pareto.png", dpi=110)
    return folder / "pareto.png"
