"""A picture of what each stage of a pipeline does during one step."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from optforge.reporting.picture_style import BLUE, DPI, GREEN, ORANGE, STYLE

_LABELS = {"forward": "forward", "backward": "backward", "weights": "backward for the weights"}
_COLORS = {"forward": BLUE, "backward": ORANGE, "weights": GREEN}
_IDLE_COLOR = "#e6e8eb"
_MOST_NUMBERS_IN_A_ROW = 70  # A narrower bar has no room for its micro-batch's number.


class _Span(NamedTuple):
    kind: str
    micro_batch: int
    start_ms: float
    end_ms: float

    @property
    def length_ms(self) -> float:
        return self.end_ms - self.start_ms


def draw_timeline(stages: Sequence[Sequence[tuple[str, int, float, float]]], title: str, folder: Path) -> Path:
    """Writes timeline.png in `folder`, and returns its path.

    Each of `stages` is a list of what that stage did. An entry has the kind of pass ("forward", "backward" or
    "weights"), the micro-batch, and the start and the end in ms.
    """
    rows = [[_Span(*span) for span in spans] for spans in stages]
    step_ms = max(span.end_ms for spans in rows for span in spans)

    path = folder / "timeline.png"
    with rc_context(STYLE):
        figure = Figure(figsize=(10, 1.4 + 0.55 * len(rows)))
        axes = figure.subplots()
        stage_labels = []
        for stage, spans in enumerate(rows):
            axes.barh(stage, step_ms, height=0.7, color=_IDLE_COLOR)
            for span in spans:
                color = _COLORS[span.kind]
                axes.barh(stage, span.length_ms, height=0.7, left=span.start_ms, color=color, edgecolor="white", lw=0.5)
                if span.length_ms > step_ms / _MOST_NUMBERS_IN_A_ROW:
                    middle_ms = (span.start_ms + span.end_ms) / 2
                    axes.text(middle_ms, stage, str(span.micro_batch), ha="center", va="center", color="white")
            idle_share = 1 - sum(span.length_ms for span in spans) / step_ms
            stage_labels.append(f"stage {stage}\n{idle_share:.0%} idle")

        axes.set_yticks(range(len(rows)), stage_labels)
        axes.set(title=f"One step of {title}; the numbers are micro-batches", xlabel="ms", xlim=(0, step_ms))
        axes.invert_yaxis()
        axes.grid(False)

        kinds = {span.kind for span in rows[0]}
        handles = [Patch(color=_COLORS[kind], label=label) for kind, label in _LABELS.items() if kind in kinds]
        handles.append(Patch(color=_IDLE_COLOR, label="idle"))
        figure.legend(handles=handles, loc="outside lower center", ncols=4)
        figure.savefig(path, dpi=DPI)
    return path
