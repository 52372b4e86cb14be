"""Brings the figures of each step to the host without making it wait for the device."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optforge.interface import IGNORE
from optforge.losses.counts import Evaluation
from optforge.runtime.clock import Stopwatch
from optforge.runtime.trees import tensors_in
from optforge.training.update import StepResult, Updater

Row = dict[str, Any]


def tokens_in(inputs: Any) -> tuple[int, int]:
    """Samples and tokens in a batch, padding included. Where there are no token ids, each sample counts as one."""
    first = next((tensor for tensor in tensors_in(inputs) if tensor.ndim), None)
    if first is None:
        return 0, 0
    return len(first), len(first) if first.is_floating_point() else first.numel()


def labels_in(inputs: Any, target: Any) -> int:
    """The tokens with a loss in a batch that is on the host."""
    labels = inputs.get("labels") if target is None and isinstance(inputs, Mapping) else target
    return _count_other_than(IGNORE, labels) or 0


def _count_other_than(value: int, tensor: Any) -> int | None:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.ndim != 2 or tensor.is_floating_point():
        return None
    return int((np.from_dlpack(tensor) != value).sum())  # it can only view host memory, so it can never wait for a GPU


class _HostCopy:
    """Numbers that the device writes to the host when it gets there."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._tensor = torch.empty(count, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda")
        self.values = self._tensor.numpy()

    def start(self, figures: Iterable[Tensor]) -> None:
        self._tensor.copy_(torch.stack(list(figures)).detach().double(), non_blocking=True)


@dataclass
class _UnderWay:
    row: Row
    names: list[str]
    copy: _HostCopy
    watch: Stopwatch
    samples: int
    tokens: int
    real_tokens: float


class StepLog:
    """Emits every `every` steps. A row that the device has not yet finished follows with a later step."""

    def __init__(self, updater: Updater, emit: Callable[[Row], None], every: int = 10) -> None:
        self.updater, self.emit, self.every = updater, emit, every
        self.world = updater.backend.data_group
        self._under_way: deque[_UnderWay] = deque()
        self._arrived: deque[Row] = deque()
        self._spare: dict[int, list[_HostCopy]] = defaultdict(list)

    def start(self) -> None:
        self._rate = self.updater.optimizer.param_groups[0].get("lr")
        self._rate = self._rate.clone() if isinstance(self._rate, Tensor) else self._rate
        self._samples = self._tokens = 0
        self._real = 0.0
        self._watch = Stopwatch(self.world.device)
        self._watch.start()

    def count(self, inputs: Any, real_tokens: float | None = None) -> None:
        samples, tokens = tokens_in(inputs)
        if real_tokens is None and isinstance(inputs, Mapping):
            real_tokens = _count_other_than(0, inputs.get("attention_mask"))
        self._real += tokens if real_tokens is None else real_tokens
        self._samples += samples
        self._tokens += tokens

    def finish(self, result: StepResult) -> None:
        steps, figures = self.updater.steps, result.metrics | {"loss": result.loss, "grad_norm": result.grad_norm}
        row: Row = {"step": steps}
        if isinstance(self._rate, Tensor) and self._rate.device == result.loss.device:
            figures["lr"] = self._rate.reshape(())
        else:
            row["lr"] = None if self._rate is None else float(self._rate)
        if self.updater.loss_scale is not None:
            row |= {"loss_scale": self.updater.loss_scale.value, "skipped_steps": self.updater.skipped_steps}
        spare = self._spare[len(figures)]
        copy = spare.pop() if spare else _HostCopy(len(figures), self.world.device)
        copy.start(figures.values())
        self._watch.stop()
        counts = self._samples, self._tokens, self._real
        self._under_way.append(_UnderWay(row, list(figures), copy, self._watch, *counts))
        while self._under_way and self._under_way[0].watch.has_finished():
            self._receive()
        self._emit_up_to(steps - steps % self.every)

    def validated(self, result: Evaluation) -> Row:
        self.flush()
        row = {"val_loss": result.loss.item(), **{f"val_{name}": mean.item() for name, mean in result.metrics.items()}}
        self.emit({"step": self.updater.steps, **row})
        return row

    def flush(self) -> None:
        """Waits for the device."""
        while self._under_way:
            self._receive()
        self._emit_up_to(math.inf)

    def _receive(self) -> None:
        step = self._under_way.popleft()
        (time_ms,) = step.watch.read_ms()
        per_second = self.world.size * 1e3 / time_ms  # takes the other ranks' shares to be the size of this one's
        row = dict(zip(step.names, step.copy.values.tolist(), strict=True)) | step.row | {"step_time_ms": time_ms}
        rates = {"samples_per_s": step.samples * per_second, "tokens_per_s": step.tokens * per_second}
        self._arrived.append(row | rates | {"real_tokens_per_s": step.real_tokens * per_second})
        self._spare[len(step.names)].append(step.copy)

    def _emit_up_to(self, step: float) -> None:
        while self._arrived and self._arrived[0]["step"] <= step:
            self.emit(self._arrived.popleft())
