"""What a sharded step sends and how long it takes, over the same step written by hand."""

import statistics
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist

import optforge
from benchmarks.by_hand import Collectives, Step, step_by_hand
from benchmarks.race import markdown
from optforge.losses.builtin import token_loss
from optforge.models.gpt import Gpt, GptConfig
from optforge.runtime.launcher import launch
from optforge.runtime.world import World

_BLOCKS, _MICRO_BATCHES, _WARM_UPS, _ROUNDS = 12, 4, 3, 30


def _model(width: int) -> Gpt:
    torch.manual_seed(0)
    return Gpt(GptConfig(vocab_size=1024, context=128, layers=_BLOCKS, width=width, heads=4))


def _steps(stack: ExitStack, sharding: str, half: bool, width: int, micro_batches: int) -> tuple[Step, Step]:
    """Ours has no fusions, so that both run the same kernels."""
    World(torch.device("cpu"))
    options = [f"sharding={sharding}", f"precision={'bf16' if half else 'fp32'}", "fusion=none", "clip_norm=1"]
    recipe = optforge.load_recipe(*options, "micro_batch=2")
    by_hand = step_by_hand(_model(width), token_loss, sharding.replace("zero3", "full"), half, micro_batches)
    run = optforge.apply_recipe(_model(width), torch.optim.AdamW, recipe, loss_fn=token_loss, device="cpu")
    return stack.enter_context(run).step, by_hand


def _sent(sharding: str, micro_batches: int) -> list[tuple[int, int, int]]:
    tokens, figures = torch.randint(1024, (2 * micro_batches, 9)), []
    with ExitStack() as stack:
        for step in _steps(stack, sharding, True, 64, micro_batches):
            for _ in range(_WARM_UPS):
                step(tokens[:, :-1], tokens[:, 1:])
            with Collectives() as sent:
                step(tokens[:, :-1], tokens[:, 1:])
            figures.append((sent.counts.total(), sent.bytes["gather"], sent.bytes.total()))
    return figures


def collectives() -> None:
    rows = [("bf16, ranks, micro-batches", "collectives", "FSDP2 by hand", "bytes gathered", "bytes in all")]
    for sharding, ranks, count in (("full", 2, 1), ("full", 2, 4), ("hybrid", 4, 4), ("zero3", 2, 4)):
        ours, by_hand = launch(ranks, _sent, sharding, count)[0]
        ratios = (f"{mine / theirs:.2f}x" for mine, theirs in zip(ours[1:], by_hand[1:], strict=True))
        rows.append((f"{sharding}, {ranks}, {count}", str(ours[0]), str(by_hand[0]), *ratios))
    print(markdown(rows))


def _timed(sharding: str) -> list[list[float]]:
    tokens, times = torch.randint(1024, (2 * _MICRO_BATCHES, 129)), [[], []]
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
    rows = [("fp32 on 2 ranks", "ours", "by hand", "median ratio", "quartiles")]
    for sharding in ("ddp", "full"):
        times = launch(2, _timed, sharding)[0]
        low, median, high = statistics.quantiles([ours / by_hand for ours, by_hand in zip(*times, strict=True)], n=4)
        medians = (f"{1e3 * statistics.median(each):.0f} ms" for each in times)
        rows.append((sharding, *medians, f"{median:.3f}x", f"{low:.3f} to {high:.3f}"))
    print(markdown(rows))
