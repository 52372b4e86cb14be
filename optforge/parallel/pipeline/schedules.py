"""Runs micro-batches through torch's pipeline schedules, and times what each stage does.

A schedule wants to split the batch itself and to compute the loss. Here every stage already has the real micro-batches,
and the last chunk returns the loss. So the schedule is given a dummy batch of one zero for each micro-batch, and each
chunk looks up the real one by its number.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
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
_SCHEDULES_KEPT = 2  # Each is for one shape, and holds a buffer for every micro-batch.
_STEPS_KEPT = 50


class TimedAction(NamedTuple):
    """Something that a stage has done to a micro-batch: "forward", "backward", or under zero_bubble "weights"."""

    kind: str
    micro_batch: int


@dataclass
class Timing:
    """One training step on this rank.

    Attributes:
        watch: It has an empty lap at the step's start, one lap for each action, and an empty lap at the end.
        micro_batches: The number of micro-batches in the step.
        actions: What the stage did, in order.
        most_in_flight: The most micro-batches whose activations one chunk kept at once.
    """

    watch: Stopwatch
    micro_batches: int
    actions: list[TimedAction] = field(default_factory=list)
    most_in_flight: int = 0

    def mark(self) -> None:
        """Records an empty lap."""
        self.watch.start()
        self.watch.stop()


class _Stage(pipelining.PipelineStage):
    """torch's stage for one of our chunks. In its method names, a "chunk" is a micro-batch."""

    runner: "Runner"
    in_flight = 0

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        chunk = cast(ModelChunk, self.submod)
        chunk.work = self.runner.wave[fwd_chunk_id]
        try:
            with self._timed("forward", fwd_chunk_id, change_in_flight=1):
                return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        except RuntimeError as error:  # torch wraps the model's own error.
            raise (error.__cause__ or error) from None
        finally:
            chunk.work = None

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        frees_activations = kwargs.get("full_backward", True)
        with self._timed("backward", bwd_chunk_id, change_in_flight=-1 if frees_activations else 0):
            super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        # Without the group, a checkpointed block would be recomputed for each of its weights.
        with self._timed("weights", bwd_chunk_id, change_in_flight=-1), GraphExecGroup():
            super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        gradients, weight_groups = super().backward_maybe_with_nosync(*args, **kwargs)
        if weight_groups:  # The backward pass that is put off would fail on a weight that this micro-batch did not use.
            weight_groups = [group for group in weight_groups if group.get("grads")]
        return gradients, weight_groups

    @contextmanager
    def _timed(self, kind: str, index_in_wave: int, change_in_flight: int) -> Iterator[None]:
        timing = self.runner.timing
        if timing is None:
            yield
            return
        self.in_flight += change_in_flight
        timing.most_in_flight = max(timing.most_in_flight, self.in_flight)
        timing.watch.start()
        yield
        timing.watch.stop()
        timing.actions.append(TimedAction(kind, self.runner.wave_start + index_in_wave))


class Runner:
    """Runs this stage's chunks. A wave is the micro-batches of one call of a schedule, which usually are all of them.

    Attributes:
        timings: The last training steps.
        timing: The step that is running, or None in an evaluation.
        wave: The micro-batches that are running.
        wave_start: The number of the first of them in the step.
        sent_bytes: The bytes that went forward across all cuts in the last training step.
    """

    def __init__(self, chunks: Sequence[ModelChunk], settings: Pipeline, pipeline_group: World) -> None:
        self.chunks = chunks
        self.timings: deque[Timing] = deque(maxlen=_STEPS_KEPT)
        self.timing: Timing | None = None
        self.wave: Sequence[MicroBatchWork] = ()
        self.wave_start = 0
        self.sent_bytes = 0
        self._settings = settings
        self._group = pipeline_group
        self._schedules: OrderedDict[Hashable, Any] = OrderedDict()  # The most recently used is last.

    def run(self, works: Sequence[MicroBatchWork], training: bool) -> None:
        """Runs the micro-batches forward, and in training backward too. All stages have to call it together."""
        # The extra one at the end stands for the loss.
        messages = [self._message_into(chunk, works) for chunk in range(self._settings.all_chunks + 1)]
        for chunk in self.chunks:
            chunk.message_like = messages[chunk.index + 1]

        self.timing = Timing(Stopwatch(self._group.device), len(works)) if training else None
        if self.timing:
            self.timing.mark()
        wave_size = self._settings.max_in_flight or len(works)
        try:
            for start in range(0, len(works), wave_size):
                self.wave_start = start
                self.wave = works[start : start + wave_size]
                self._run_wave(messages, training)
        except BaseException:
            self._schedules.clear()  # A schedule that has failed is left in the middle of its step.
            raise
        finally:
            self.wave = ()

        if self.timing:
            self.timing.mark()
            self.timings.append(self.timing)
            self.sent_bytes = len(works) * sum(message.nbytes for message in messages[1:-1])

    def _run_wave(self, messages: list[Tensor], training: bool) -> None:
        schedule = self._cached_schedule(len(self.wave), messages, training)
        dummy_batch = torch.zeros(len(self.wave), device=self._group.device)
        inputs = [dummy_batch] if self._group.rank == 0 else []
        schedule.step(*inputs, target=dummy_batch if training else None, return_outputs=False)

    def _message_into(self, chunk: int, works: Sequence[MicroBatchWork]) -> Tensor:
        """Returns a meta tensor like the chunk's input. A schedule has one shape, that of its largest micro-batch."""
        crosses_a_cut = 0 < chunk < self._settings.all_chunks
        dtype = torch.bfloat16 if crosses_a_cut and self._settings.send_dtype else works[0].route.dtype(chunk)
        elements = max(work.route.elements(chunk) for work in works)
        return torch.empty(elements + 1, dtype=dtype, device="meta")  # The last element is the link.

    def _cached_schedule(self, micro_batches: int, messages: list[Tensor], training: bool) -> Any:
        shapes = tuple((len(message), message.dtype) for message in messages)
        key = (micro_batches, training, shapes)
        if key not in self._schedules:
            self._schedules[key] = self._make_schedule(micro_batches, messages, training)
        self._schedules.move_to_end(key)
        if len(self._schedules) > _SCHEDULES_KEPT:
            self._schedules.popitem(last=False)
        return self._schedules[key]

    def _make_schedule(self, micro_batches: int, messages: list[Tensor], training: bool) -> Any:
        stages = [self._make_stage(chunk, messages, training) for chunk in self.chunks]
        if training:
            schedule_class = _SCHEDULES[self._settings.name]
        else:  # With no backward pass, the simplest schedule for that many chunks is as good as any.
            schedule_class = _SCHEDULES["interleaved" if len(stages) > 1 else "gpipe"]
        takes_one_stage = issubclass(schedule_class, pipelining.schedules.PipelineScheduleSingle)
        return schedule_class(
            stages[0] if takes_one_stage else stages,
            micro_batches,
            loss_fn=_already_the_loss if training else None,
            scale_grads=False,  # The last chunk has weighted its loss.
        )

    def _make_stage(self, chunk: ModelChunk, messages: list[Tensor], training: bool) -> _Stage:
        device = self._group.device
        received = torch.empty_like(messages[chunk.index], device=device)
        received.requires_grad_(training and chunk.index > 0)
        sent = torch.empty_like(messages[chunk.index + 1], device=device)
        sent.requires_grad_(training)
        stage = _Stage(
            chunk,
            chunk.index,
            self._settings.all_chunks,
            received.device,
            input_args=received,
            output_args=sent,
            group=self._group.group,
        )
        stage.runner = self
        return stage


def _already_the_loss(output: Tensor, _dummy_target: Tensor) -> Tensor:
    return output
