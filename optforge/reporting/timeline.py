"""A picture of what each stage of a pipeline does during one step."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from optforge.reporting.charts import STYLE

_KINDS = {
    "forward": ("forward", "#2a7f9e"),
    "backward": ("backward", "#d9822b"),
    "weights": ("backward for the weights", "#5a9b4f"),
}
_IDLE = "#e6e8eb"


def draw_timeline(stages: Sequence[Sequence[tuple[str, int, float, float]]], title: str, folder: Path) -> Path:
    """Each stage is a list of what it did: the kind, the micro-batch, and its start and end in ms."""
    end = max(span[3] for spans in stages for span in spans)
    with rc_context(STYLE):
        figure = Figure(figsize=(10, 1.4 + 0.55 * len(stages)))
        axes = figure.subplots()
        for row, spans in enumerate(stages):
            axes.barh(row, end, height=0.7, color=_IDLE)
            for kind, micro_batch, start, stop in spans:
                axes.barh(row, stop - start, 0.7, start, color=_KINDS[kind][1], edgecolor="white", lw=0.5)
                if stop - start > end / 70:
                    axes.text((start + stop) / 2, row, str(micro_batch), ha="center", va="center", color="white")
        idle = [1 - sum(stop - start for *_, start, stop in spans) / end for spans in stages]
        axes.set_yticks(range(len(stages)), [f"stage {row}\n{share:.0%} idle" for row, share in enumerate(idle)])
        axes.set(title=f"One step of {title}; the numbers are micro-batches", xlabel="ms", xlim=(0, end))
        axes.invert_yaxis()
        axes.grid(False)
        shown = [_KINDS[kind] for kind in _KINDS if any(span[0] == kind for span in stages[0])] + [("idle", _IDLE)]
        figure.legend(handles=[Patch(color=c, label=label) for label, c in shown], loc="outside lower center", ncols=4)
        figure.savefig(folder / "timeline.png", dpi=110)
    return folder / "timeline.png"
