"""Two suites of scripts/measure_costs: what a sharded step sends, and how long it takes.

Both compare optforge's step of a 12-block GPT with the same step written by hand (by_hand.py). The collectives of one
steady step are counted. The times are those of the two steps in turn, in the same processes.
"""

import statistics
import time
from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.distributed as dist

import optforge
from benchmarks.by_hand import Collectives, Step, step_by_hand
from benchmarks.race import markdown
from optforge.losses.builtin import token_loss
from optforge.models.gpt import Gpt, GptConfig
from optforge.runtime.launcher import launch
from optforge.runtime.world import World

_BLOCKS = 12
_MICRO_BATCHES = 4
_WARM_UPS = 3
_ROUNDS = 30


class _Sent(NamedTuple):
    collectives: int
    gathered_bytes: int
    all_bytes: int


def _model(width: int) -> Gpt:
    torch.manual_seed(0)
    return Gpt(GptConfig(vocab_size=1024, context=128, layers=_BLOCKS, width=width, heads=4))


def _steps(stack: ExitStack, sharding: str, half: bool, width: int, micro_batches: int) -> tuple[Step, Step]:
    """Returns optforge's step and the one by hand. Ours has no fusions, so that both run the same kernels."""
    World(torch.device("cpu"))  # It opens the process group.
    options = [f"sharding={sharding}", f"precision={'bf16' if half else 'fp32'}", "fusion=none", "clip_norm=1"]
    recipe = optforge.load_recipe(*options, "micro_batch=2")
    by_hand = step_by_hand(_model(width), token_loss, sharding.replace("zero3", "full"), half, micro_batches)
    run = optforge.apply_recipe(_model(width), torch.optim.AdamW, recipe, loss_fn=token_loss, device="cpu")
    return stack.enter_context(run).step, by_hand


def _sent(sharding: str, micro_batches: int) -> list[_Sent]:
    tokens = torch.randint(1024, (2 * micro_batches, 9))
    figures = []
    with ExitStack() as stack:
        for step in _steps(stack, sharding, True, 64, micro_batches):
            for _ in range(_WARM_UPS):
                step(tokens[:, :-1], tokens[:, 1:])
            with Collectives() as sent:
                step(tokens[:, :-1], tokens[:, 1:])
            figures.append(_Sent(sent.counts.total(), sent.bytes["gather"], sent.bytes.total()))
    return figures


def collectives() -> None:
    """Prints the collectives of both steps, and our bytes over those by hand."""
    rows = [("bf16, ranks, micro-batches", "collectives", "FSDP2 by hand", "bytes gathered", "bytes in all")]
    for sharding, ranks, count in (("full", 2, 1), ("full", 2, 4), ("hybrid", 4, 4), ("zero3", 2, 4)):
        ours, by_hand = launch(ranks, _sent, sharding, count)[0]
        gathered = f"{ours.gathered_bytes / by_hand.gathered_bytes:.2f}x"
        in_all = f"{ours.all_bytes / by_hand.all_bytes:.2f}x"
        rows.append(
            (f"{sharding}, {ranks}, {count}", str(ours.collectives), str(by_hand.collectives), gathered, in_all)
        )
    print(markdown(rows))


def _timed(sharding: str) -> list[list[float]]:
    """Returns the seconds of our steps, and of those by hand. They take turns at going first."""
    tokens = torch.randint(1024, (2 * _MICRO_BATCHES, 129))
    times = [[], []]
    with ExitStack() as stack:
        steps = _steps(stack, sharding, False, 192, _MICRO_BATCHES)
        for number in range(_WARM_UPS + _ROUNDS):
            for which in (number % 2, 1 - number % 2):
                dist.barrier()
                started = time.perf_counter()
                steps[which](tokens[:, :-1], tokens[:, 1:])
                times[which].append(time.perf_counter() - started)
    return [each[_WARM_UPS:] for each in times]


def step_time() -> None:
    """Prints the time of both steps, and the quartiles of their ratio."""
    rows = [("fp32 on 2 ranks", "ours", "by hand", "median ratio", "quartiles")]
    for sharding in ("ddp", "full"):
        times = launch(2, _timed, sharding)[0]
        low, median, high = statistics.quantiles([ours / by_hand for ours, by_hand in zip(*times, strict=True)], n=4)
        medians = (f"{1e3 * statistics.median(each):.0f} ms" for each in times)
        rows.append((sharding, *medians, f"{median:.3f}x", f"{low:.3f} to {high:.3f}"))
    print(markdown(rows))
