"""What a job prints: progress, as a bar or as plain lines, and the closing table."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from optforge.recipe.objective import speed_metric
from optforge.reporting.secrets import redacted


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "loss": ("loss", "{:.4f}".format),
    "val_loss": ("validation loss", "{:.5f}".format),
    "val_accuracy": ("validation accuracy", "{:.1%}".format),
    "step_time_ms": ("step time", "{:,.1f} ms".format),
    "tokens_per_s": ("tokens/s", "{:,.0f}".format),
    "real_tokens_per_s": ("real tokens/s", "{:,.0f}".format),
    "learned_tokens": ("learned tokens", "{:,}".format),
    "train_tokens_per_s": ("training tokens/s", "{:,.0f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "train_mfu": ("training MFU", "{:.1%}".format),
    "decode_tokens_per_s": ("decode tokens/s", "{:,.1f}".format),
    "decode_gb_per_s": ("decode GB/s", "{:,.1f}".format),
    "forward_latency_ms": ("forward latency", "{:,.2f} ms".format),
    "peak_memory_bytes": ("peak memory", size),
    "peak_reserved_bytes": ("peak reserved", size),
    "stage_time_ms": ("time of each stage", lambda times: ", ".join(f"{time:,.0f}" for time in times) + " ms"),
    "stage_peak_memory_bytes": ("peak of each stage", lambda peaks: ", ".join(map(size, peaks))),
    "in_flight": ("micro-batches in flight", lambda counts: ", ".join(map(str, counts))),
    "bubble_ratio": ("bubble", "{:.1%}".format),
    "pipeline_efficiency": ("efficiency", "{:.1%}".format),
    "stage_imbalance": ("imbalance", "{:.2f}x".format),
    "warmup_s": ("warm-up", "{:.1f} s".format),
    "loss_scale": ("loss scale", "{:g}".format),
    "skipped_steps": ("skipped steps", str),
    "save_stall_ms": ("stall for each save", "{:,.0f} ms".format),
    "restarts": ("restarts", str),
    "lost_steps": ("lost steps", str),
    "recovery_s": ("time to recover", "{:.1f} s".format),
}


def labelled(metric: str) -> tuple[str, Callable[[Any], str]]:
    """A metric's name for readers, and how its values are shown."""
    name, _, batch = metric.partition(".")
    label, show = _FIGURES.get(name, (name, size if name.endswith("_bytes") else "{:,.4g}".format))
    return f"{label}, batch {batch}" if batch else label, show


class Display:
    def __init__(self, every: int) -> None:
        self._every, self._total = every, 0
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._speed = "tokens_per_s"  # until a step has padding

    def say(self, text: str, end: str = "\n") -> None:
        self._console.print(redacted(text), end=end)

    def start(self, steps: int) -> None:
        self._total = steps
        if sys.stdout.isatty():
            columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=self._console)
            self._task = self._bar.add_task("warming up", total=steps)
            self._bar.start()

    def row(self, row: Mapping[str, Any]) -> None:
        step = row["step"]
        where = f"step {step:>{len(str(self._total))}}/{self._total}"
        if "val_loss" in row:
            if self._total:
                each = "".join(f"  {key[9:]} {value:.4f}" for key, value in row.items() if key.startswith("val_loss/"))
                self.say(f"{where}  validation loss {row['val_loss']:.4f}{each}")
            return
        speed = self._speed = speed_metric(row) if self._speed == "tokens_per_s" else self._speed
        figures = f"loss {row['loss']:.4f}  {row[speed]:,.0f} {labelled(speed)[0]}"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=figures)
        elif step in (1, self._total) or step % self._every == 0:
            self.say(f"{where}  {figures}")

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def table(self, metrics: Mapping[str, Any]) -> None:
        table = Table(box=box.SIMPLE, show_header=False)
        table.add_column()
        table.add_column(justify="right")
        table.add_column()
        for row in _rows(metrics):
            table.add_row(*row)
        if table.row_count:
            self._console.print(table, soft_wrap=False)


def _rows(metrics: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    spreads = metrics.get("spread", {})
    other_speed = {"tokens_per_s", "real_tokens_per_s"} - {speed_metric(metrics)}
    for key, (label, show) in _FIGURES.items():
        if key in other_speed:
            continue
        value, spread = metrics.get(key), spreads.get(key)
        if isinstance(value, Mapping):
            for batch, figure in value.items():
                yield f"{label}, batch {batch}", show(figure), f"± {show(spread[batch])}" if spread else ""
        elif value is not None and not (key in ("tokens_per_s", "mfu", "step_time_ms") and "train_mfu" in metrics):
            note = f"± {show(spread)}" if spread else ""
            if key == "loss":
                note = f"from {show(metrics['losses'][0])}"
            if key == "bubble_ratio":
                note = f"ideally {show(metrics['ideal_bubble_ratio'])}"
            if key == "mfu":
                note = f"of {metrics['peak_flops'] / 1e12:,.3g} TFLOP/s, {metrics['peak_flops_source']}"
            yield label, show(value), note
