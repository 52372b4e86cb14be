"""What tensor and context parallelism hold and send, and how fast grouped experts are."""

import statistics
import time
from typing import Any

import torch

import optforge
from optforge.losses.builtin import token_loss
from optforge.runtime.launcher import launch
from optforge.runtime.trees import local

from .by_hand import Collectives
from .layouts_by_hand import PLAN, VOCABULARY, Decoder, layout_by_hand
from .race import Target, markdown

_HEADER = ("target", "measured", "must be", "result")
_WARM_UPS, _ROUNDS = 3, 15


def _transformers_model(family: str, **sizes: Any) -> Any:
    import transformers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "use_cache": False, **sizes}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))


def _held(rows: int, length: int, *overrides: str) -> tuple[int, int]:
    """The bytes of a block's weights, and those that the forward pass and the loss add until the backward pass."""
    model = _transformers_model("llama", vocab_size=2048, hidden_size=256, intermediate_size=896, num_hidden_layers=8)
    tokens, held = torch.randint(2048, (rows, length), generator=torch.Generator().manual_seed(0)), []

    def loss_fn(output: Any, target: torch.Tensor) -> torch.Tensor:
        loss = token_loss(output, target)
        held.append(memory.allocated_bytes)
        return loss

    recipe = optforge.load_recipe(*overrides)
    with optforge.apply_recipe(model, torch.optim.AdamW, recipe, loss_fn=loss_fn, device="cpu") as run:
        for _ in range(_WARM_UPS):
            with optforge.track_memory("cpu") as memory:
                before = memory.allocated_bytes
                run.step(tokens, tokens)
        return sum(local(weight).nbytes for weight in model.model.layers[0].parameters()), held[-1] - before


def layout_memory() -> None:
    def ratios(ranks: int, override: str, *shape: int) -> list[float]:
        shared, alone = launch(ranks, _held, *shape, override), _held(*shape)
        return [max(each) / whole for *each, whole in zip(*shared, alone, strict=True)]

    weights, activations = ratios(2, "tensor_parallel=2", 4, 512)
    long = ratios(4, "context_parallel=4", 1, 8192)[1]
    targets = [
        Target("tensor_parallel=2: a block's weights", weights, 0.55, True),
        Target("tensor_parallel=2: activations", activations, 0.6, True),
        Target("context_parallel=4: activations at 8,192 tokens", long, 0.3, True),
    ]
    print(markdown([_HEADER, *(target.row() for target in targets)]))


def sent_under(tensor: int, context: int, sharded: bool) -> list[tuple[int, int]]:
    """The collectives and bytes of our step, and of one by hand. An all-reduce is a scatter and a gather in bytes."""
    overrides = f"tensor_parallel={tensor}", f"context_parallel={context}", f"sharding={'full' if sharded else 'none'}"
    recipe, options = optforge.load_recipe(*overrides, "clip_norm=1"), {"tensor_plan": PLAN if tensor > 1 else None}
    tokens, sent = torch.randint(VOCABULARY, (2, 129), generator=torch.Generator().manual_seed(0)), []
    with optforge.apply_recipe(
        Decoder(), torch.optim.AdamW, recipe, loss_fn=token_loss, device="cpu", **options
    ) as run:
        for step in (run.step, layout_by_hand(Decoder(), tensor, context)):
            for _ in range(_WARM_UPS + 1):
                with Collectives() as last:
                    step(tokens[:, :-1], tokens[:, 1:])
            sent.append((last.counts.total(), last.bytes.total() + last.bytes["reduce"]))
    return sent


def layout_collectives() -> None:
    rows = [("tensor, context, shards", "collectives", "by hand", "bytes", "by hand")]
    for tensor, context, shards in ((2, 1, 1), (2, 1, 2), (1, 2, 2), (1, 2, 4), (2, 2, 2)):
        ours, by_hand = launch(tensor * shards, sent_under, tensor, context, shards > 1)[0]
        rows.append(
            (f"{tensor}, {context}, {shards}", str(ours[0]), str(by_hand[0]), f"{ours[1]:,}", f"{by_hand[1]:,}")
        )
    print(markdown(rows))


def expert_times(device: str, rows: int, length: int, *overrides: str, **sizes: int) -> dict[str, list[float]]:
    """Seconds for a step of a Qwen3-MoE with 64 experts, of which 8 are active. Only the experts differ."""
    sizes |= {"num_experts": 64, "num_experts_per_tok": 8, "vocab_size": 2048}
    tokens, runs = torch.randint(2048, (rows, length)), {}
    for name, kind in {"optforge": "eager", "loop": "eager", "grouped_mm": "grouped_mm"}.items():
        model = _transformers_model("qwen3_moe", experts_implementation=kind, **sizes)
        recipe = optforge.load_recipe(*overrides, f"fusion.experts={name == 'optforge'}")
        runs[name] = optforge.apply_recipe(model, torch.optim.AdamW, recipe, loss_fn=token_loss, device=device)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(_WARM_UPS + _ROUNDS):
        for name in sorted(runs, reverse=bool(number % 2)):
            started = time.perf_counter()
            runs[name].step(tokens, tokens).loss.item()
            times[name].append(time.perf_counter() - started)
    for run in runs.values():
        run.close()
    return {name: each[_WARM_UPS:] for name, each in times.items()}


def expert_targets(times: dict[str, list[float]]) -> list[Target]:
    def gain(other: str) -> float:
        return statistics.median(theirs / ours for ours, theirs in zip(times["optforge"], times[other], strict=True))

    return [
        Target("64 experts: speed over transformers' loop", gain("loop"), 1.3),
        Target("64 experts: speed over transformers' grouped_mm", gain("grouped_mm"), 1),
    ]


def experts() -> None:
    times = expert_times("cpu", 4, 128, hidden_size=256, moe_intermediate_size=96, num_hidden_layers=4)
    print(*(f"{name}: {1e3 * statistics.median(each):.0f} ms" for name, each in times.items()), sep=", ", end="\n\n")
    print(markdown([_HEADER, *(target.row() for target in expert_targets(times))]))
