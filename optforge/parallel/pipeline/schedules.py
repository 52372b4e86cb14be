"""Runs micro-batches through torch's schedules, and times what each stage does."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed import pipelining
from torch.utils.checkpoint import GraphExecGroup

from optforge.parallel.pipeline.chunks import MicroBatchWork, ModelChunk
from optforge.recipe.options.pipeline import Pipeline
from optforge.runtime.clock import Stopwatch
from optforge.runtime.world import World

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}
_SCHEDULES_KEPT = 2  # each is for one shape, and holds a buffer for every micro-batch
_STEPS_KEPT = 50


@dataclass
class Timing:
    """One training step on this rank. The first and last laps mark its start and end."""

    watch: Stopwatch
    micro_batches: int
    actions: list[tuple[str, int]] = field(default_factory=list)  # the kind and the micro-batch of the other laps
    most_in_flight: int = 0

    def mark(self) -> None:
        self.watch.start()
        self.watch.stop()


class _Stage(pipelining.PipelineStage):
    runner: "Runner"
    in_flight = 0

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.submod.work = self.runner.wave[fwd_chunk_id]  # type: ignore[assignment]
        try:
            with self._timed("forward", fwd_chunk_id, 1):
                return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        except RuntimeError as error:  # torch wraps the model's own error
            raise (error.__cause__ or error) from None
        finally:
            self.submod.work = None  # type: ignore[assignment]

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        with self._timed("backward", bwd_chunk_id, -kwargs.get("full_backward", True)):
            super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        # Without the group, a checkpointed block would be recomputed for each of its weights.
        with self._timed("weights", bwd_chunk_id, -1), GraphExecGroup():
            super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        gradients, groups = super().backward_maybe_with_nosync(*args, **kwargs)
        # The put-off backward pass would fail on a weight that this micro-batch did not use.
        return gradients, groups and [group for group in groups if group.get("grads")]

    @contextmanager
    def _timed(self, kind: str, micro_batch: int, change: int) -> Iterator[None]:
        if (timing := self.runner.timing) is None:
            yield
            return
        self.in_flight += change
        timing.most_in_flight = max(timing.most_in_flight, self.in_flight)
        timing.watch.start()
        yield
        timing.watch.stop()
        timing.actions.append((kind, self.runner.done + micro_batch))


class Runner:
    def __init__(self, chunks: Sequence[ModelChunk], settings: Pipeline, pipeline_group: World) -> None:
        self.chunks, self.settings, self.pipeline_group = chunks, settings, pipeline_group
        self.timings: deque[Timing] = deque(maxlen=_STEPS_KEPT)
        self.timing: Timing | None = None
        self.wave: Sequence[MicroBatchWork] = ()
        self.done = 0
        self.sent_bytes = 0  # forward, across all cuts, in the last training step
        self._schedules: OrderedDict[Any, Any] = OrderedDict()

    def run(self, works: Sequence[MicroBatchWork], training: bool) -> None:
        size = self.settings.max_in_flight or len(works)
        messages = [self._message(works, chunk) for chunk in range(self.settings.all_chunks + 1)]
        for chunk in self.chunks:
            chunk.sends = messages[chunk.index + 1]
        self.timing = timing = Timing(Stopwatch(self.pipeline_group.device), len(works)) if training else None
        if timing:
            timing.mark()
        try:
            for self.done in range(0, len(works), size):
                self.wave = works[self.done : self.done + size]
                schedule = self._schedule(len(self.wave), messages, training)
                nothing = torch.zeros(len(self.wave), device=self.pipeline_group.device)  # stages have the real batch
                inputs = [nothing] if self.pipeline_group.rank == 0 else []
                schedule.step(*inputs, target=nothing if training else None, return_outputs=False)
        except BaseException:
            self._schedules.clear()
            raise
        finally:
            self.wave = ()
        if timing:
            timing.mark()
            self.timings.append(timing)
            self.sent_bytes = len(works) * sum(message.nbytes for message in messages[1:-1])

    def _message(self, works: Sequence[MicroBatchWork], chunk: int) -> torch.Tensor:
        """What goes into a chunk. A schedule has one shape for all its micro-batches, so it is that of the largest."""
        dtype = works[0].route.dtype(chunk)
        dtype = torch.bfloat16 if self.settings.send_dtype and 0 < chunk < self.settings.all_chunks else dtype
        return torch.empty(max(work.route.elements(chunk) for work in works) + 1, dtype=dtype, device="meta")

    def _schedule(self, count: int, messages: list[torch.Tensor], training: bool) -> Any:
        key = count, training, *((len(message), message.dtype) for message in messages)
        if key not in self._schedules:
            stages = []
            for chunk in self.chunks:
                received, sent = (
                    torch.empty_like(messages[index], device=self.pipeline_group.device).requires_grad_(
                        training and index > 0
                    )
                    for index in (chunk.index, chunk.index + 1)
                )
                shapes: Any = {"input_args": received, "output_args": sent, "group": self.pipeline_group.group}
                stages.append(_Stage(chunk, chunk.index, self.settings.all_chunks, received.device, **shapes))
                stages[-1].runner = self
            kind = _SCHEDULES[self.settings.name if training else "interleaved" if len(stages) > 1 else "gpipe"]
            self._schedules[key] = kind(
                stages[0] if issubclass(kind, pipelining.schedules.PipelineScheduleSingle) else stages,
                count,
                loss_fn=(lambda loss, _: loss) if training else None,  # the last chunk has weighted it already
                scale_grads=False,
            )
        self._schedules.move_to_end(key)
        if len(self._schedules) > _SCHEDULES_KEPT:
            self._schedules.popitem(last=False)
        return self._schedules[key]
