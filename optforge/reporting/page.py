"""A comparison as one HTML file that needs nothing else."""

import io
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from optforge.reporting.comparison import Comparison
from optforge.reporting.comparison_text import LEGEND, printable, shown_table, winner_lines

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>optforge comparison</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 76em; margin: 2em auto;
       padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .5em; border-bottom: 1px solid #dde1e6; text-align: left; vertical-align: top }
.ranked td, .ranked th { white-space: nowrap } .figure { text-align: right } .winner { background: #e7f4f8 }
pre { background: #f3f5f7; padding: .7em; white-space: pre-wrap; overflow-wrap: anywhere }
.scroll { overflow-x: auto } .small { color: #5c6670; font-size: .88em }
.note { border-left: 3px solid #d9822b; padding-left: .7em }
svg { width: 100%; max-width: 62em; height: auto; margin-top: 1.5em }
</style>
<h1>optforge comparison</h1>"""
_CAPTIONS = {
    "speed_memory": "No job beats one on the dashed front in both speed and memory. Bars show the spread.",
    "losses": "Recipes that keep the maths lie on top of each other; the lower panel shows how far apart they are.",
    "effects": "The geometric mean over pairs of jobs that differ in this setting alone. Blue is better.",
}


def write_page(comparison: Comparison, charts: Mapping[str, Figure], folder: Path) -> Path:
    verdict, *command = winner_lines(comparison)
    parts = [_HEAD, _tag("p", verdict), *(_tag("pre", line) for line in command)]
    parts += [_tag("p", note, "note") for note in comparison.notes]
    if comparison.finished:
        headers, rows = shown_table(comparison)
        settings = 1 + max(1, len(comparison.keys))
        parts += ['<div class="scroll"><table class="ranked">', _row("th", headers, settings)]
        for entry, row in zip(comparison.finished, rows, strict=True):
            parts.append(_row("td", row, settings, "winner" if entry is comparison.winner else ""))
        parts += ["</table></div>", _tag("p", LEGEND, "small")]
    if comparison.unfinished:
        parts += ["<h2>Did not finish</h2><table>", _row("th", ["job", "status", "reason"], 3)]
        parts += [_row("td", [e.label, e.results["status"], e.reason], 3) for e in comparison.unfinished]
        parts.append("</table>")
    for name, chart in charts.items():
        parts += [_svg(chart, name), _tag("p", _CAPTIONS[name], "small")]
    path = folder / "comparison.html"
    path.write_text("\n".join([*parts, "</html>\n"]), encoding="utf-8")
    return path


def _tag(name: str, text: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{escape(printable(text))}</{name}>'


def _row(cell: str, texts: Iterable[str], first_figure: int, kind: str = "") -> str:
    cells = (_tag(cell, text, "figure" if index >= first_figure else "") for index, text in enumerate(texts))
    return f'<tr class="{kind}">{"".join(cells)}</tr>'


def _svg(chart: Figure, name: str) -> str:
    drawing = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        chart.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]
