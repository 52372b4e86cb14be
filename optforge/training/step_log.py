"""Collects the figures of each step without reading them, and reads them in one go."""

from collections.abc import Callable
from typing import Any

import torch

from optforge.runtime.clock import Stopwatch
from optforge.runtime.trees import tensors_in
from optforge.training.tally import Evaluation
from optforge.training.update import StepResult, Updater

Row = dict[str, Any]


def tokens_in(inputs: Any) -> tuple[int, int]:
    """Samples and tokens in a batch, padding included. Where there are no token ids, each sample counts as one."""
    first = next((tensor for tensor in tensors_in(inputs) if tensor.ndim), None)
    if first is None:
        return 0, 0
    return len(first), len(first) if first.is_floating_point() else first.numel()


class StepLog:
    def __init__(self, updater: Updater, emit: Callable[[Row], None], every: int = 10) -> None:
        self.updater, self.emit, self.every = updater, emit, every
        self.world = updater.backend.world
        self._watch = Stopwatch(self.world.device)
        self._pending: list[tuple[Row, StepResult, int, int]] = []

    def start(self) -> None:
        self._rate = self.updater.optimizer.param_groups[0].get("lr")
        self._rate = self._rate.clone() if isinstance(self._rate, torch.Tensor) else self._rate
        self._samples = self._tokens = 0
        self._watch.start()

    def count(self, inputs: Any) -> None:
        samples, tokens = tokens_in(inputs)
        self._samples += samples
        self._tokens += tokens

    def finish(self, result: StepResult) -> None:
        self._watch.stop()
        row = {"step": self.updater.steps, "lr": self._rate}
        if self.updater.loss_scale is not None:
            row |= {"loss_scale": self.updater.loss_scale.value, "skipped_steps": self.updater.skipped_steps}
        self._pending.append((row, result, self._samples, self._tokens))
        if self.updater.steps % self.every == 0:
            self.flush()

    def validated(self, result: Evaluation) -> Row:
        self.flush()
        row = {"val_loss": result.loss.item(), **{f"val_{name}": mean.item() for name, mean in result.metrics.items()}}
        self.emit({"step": self.updater.steps, **row})
        return row

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for (row, result, samples, tokens), time_ms in zip(pending, self._watch.read_ms(), strict=True):
            per_second = self.world.size * 1e3 / time_ms  # takes the other ranks' shares to be the size of this one's
            row |= {"loss": result.loss.item(), "grad_norm": result.grad_norm.item(), "step_time_ms": time_ms}
            row |= {"samples_per_s": samples * per_second, "tokens_per_s": tokens * per_second}
            row["lr"] = None if row["lr"] is None else float(row["lr"])
            self.emit({name: mean.item() for name, mean in result.metrics.items()} | row)
