"""CUDA graphs: the values of what is captured are computed at each replay, and not during the capture.

torch's own code begins and ends the capture and keeps its memory pool. Meanwhile the work that would compute values is
put on a tape. It holds addresses and frozen Python numbers, as a graph does, and a replay runs no code of the program.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tests.simulated_gpu import log, values
from tests.simulated_gpu.host import hide_from_dynamo, unseen


@dataclass
class _Tape:
    work: list[Callable[[], None]] = field(default_factory=list)
    random_state: tuple[int, int] = (0, 0)  # the generator's seed and offset as the latest replay began


_recording: _Tape | None = None


def run_or_record(work: Callable[[], None]) -> None:
    if _is_recording():
        _recording.work.append(work)
    else:
        work()


def next_random_state(generator: torch.Generator | None) -> Callable[[], tuple[int, int]]:
    """Returns a function that gives the seed and the offset from which the next random operator draws.

    In a capture the generator counts its offset from the start of the graph, and each replay begins at a new one.
    """
    seed, offset = _random_state(generator)
    if not _is_recording():
        return lambda: (seed, offset)
    tape = _recording
    return lambda: (tape.random_state[0], tape.random_state[1] + offset)


def install() -> None:
    graph_class = torch.cuda.CUDAGraph
    begin_capture = graph_class.capture_begin
    end_capture = graph_class.capture_end
    launch = graph_class.replay

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _recording
        begin_capture(graph, *args, **kwargs)
        graph.simulated_tape = _recording = _Tape()

    def capture_end(graph: Any) -> None:
        global _recording
        _recording = None
        end_capture(graph)

    def replay(graph: Any) -> None:
        tape = graph.simulated_tape
        tape.random_state = _random_state(None)
        launch(graph)
        log.report()
        if values.are_computed:
            with unseen():
                for work in tape.work:
                    work()

    hide_from_dynamo(replay)
    graph_class.capture_begin = capture_begin
    graph_class.capture_end = capture_end
    graph_class.replay = replay


def _is_recording() -> bool:
    return _recording is not None and torch._C._cuda_isCurrentStreamCapturing()


def _random_state(generator: torch.Generator | None) -> tuple[int, int]:
    if generator is None:
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
    seed, offset = generator.get_state().view(torch.int64).tolist()  # unlike get_offset, this works in a capture
    return seed, offset
