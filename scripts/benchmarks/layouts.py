"""Three suites of scripts/measure_costs, on tensor parallelism, context parallelism and experts.

`layout_memory` measures what one rank holds, against a single process. `layout_collectives` counts what a step sends,
against layouts_by_hand.py. `experts` times grouped experts against the two implementations in transformers, step by
step in turn.
"""

import statistics
import time
from typing import Any, NamedTuple

import torch

import optforge
from optforge.losses.builtin import token_loss
from optforge.runtime.launcher import launch
from optforge.runtime.trees import local

from .by_hand import Collectives
from .layouts_by_hand import PLAN, VOCABULARY, Decoder, layout_by_hand
from .race import Target, markdown, target_table

_WARM_UPS = 3
_ROUNDS = 15


class Held(NamedTuple):
    """The bytes of one block's weights, and those that the forward pass and the loss keep for the backward pass."""

    weights: int
    activations: int


class Sent(NamedTuple):
    """What one step sends."""

    collectives: int
    nbytes: int


def _transformers_model(family: str, **sizes: Any) -> Any:
    import transformers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "use_cache": False, **sizes}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))


def _held(rows: int, length: int, *overrides: str) -> Held:
    model = _transformers_model("llama", vocab_size=2048, hidden_size=256, intermediate_size=896, num_hidden_layers=8)
    tokens = torch.randint(2048, (rows, length), generator=torch.Generator().manual_seed(0))
    held = []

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
        block_bytes = sum(local(weight).nbytes for weight in model.model.layers[0].parameters())
        return Held(block_bytes, held[-1] - before)


def _shares_of_fullest_rank(ranks: int, override: str, rows: int, length: int) -> tuple[float, float]:
    """Returns the weights and the activations of the fullest rank, as shares of those of a single process."""
    by_rank = launch(ranks, _held, rows, length, override)
    alone = _held(rows, length)
    weights = max(held.weights for held in by_rank) / alone.weights
    activations = max(held.activations for held in by_rank) / alone.activations
    return weights, activations


def layout_memory() -> None:
    """Prints how much of a Llama's weights and activations a model-parallel rank holds."""
    weights, activations = _shares_of_fullest_rank(2, "tensor_parallel=2", rows=4, length=512)
    _, long_activations = _shares_of_fullest_rank(4, "context_parallel=4", rows=1, length=8192)
    targets = [
        Target("tensor_parallel=2: a block's weights", weights, 0.55, at_most=True),
        Target("tensor_parallel=2: activations", activations, 0.6, at_most=True),
        Target("context_parallel=4: activations at 8,192 tokens", long_activations, 0.3, at_most=True),
    ]
    print(target_table(targets))


def sent_under(tensor: int, context: int, sharded: bool) -> list[Sent]:
    """Returns what our steady step sends on this rank, and what one written by hand does."""
    sharding = "full" if sharded else "none"
    recipe = optforge.load_recipe(
        f"tensor_parallel={tensor}", f"context_parallel={context}", f"sharding={sharding}", "clip_norm=1"
    )
    tensor_plan = PLAN if tensor > 1 else None
    tokens = torch.randint(VOCABULARY, (2, 129), generator=torch.Generator().manual_seed(0))
    sent = []
    with optforge.apply_recipe(
        Decoder(), torch.optim.AdamW, recipe, loss_fn=token_loss, device="cpu", tensor_plan=tensor_plan
    ) as run:
        for step in (run.step, layout_by_hand(Decoder(), tensor, context)):
            for _ in range(_WARM_UPS + 1):
                with Collectives() as last:
                    step(tokens[:, :-1], tokens[:, 1:])
            # An all-reduce sends as much as a reduce-scatter and an all-gather, so its bytes count twice.
            sent.append(Sent(last.counts.total(), last.bytes.total() + last.bytes["reduce"]))
    return sent


def layout_collectives() -> None:
    """Prints `sent_under` for five layouts."""
    rows = [("tensor, context, shards", "collectives", "by hand", "bytes", "by hand")]
    for tensor, context, shards in ((2, 1, 1), (2, 1, 2), (1, 2, 2), (1, 2, 4), (2, 2, 2)):
        ours, by_hand = launch(tensor * shards, sent_under, tensor, context, shards > 1)[0]
        layout = f"{tensor}, {context}, {shards}"
        rows.append(
            (layout, str(ours.collectives), str(by_hand.collectives), f"{ours.nbytes:,}", f"{by_hand.nbytes:,}")
        )
    print(markdown(rows))


def expert_times(device: str, rows: int, length: int, *overrides: str, **sizes: int) -> dict[str, list[float]]:
    """Returns the seconds of each step of a Qwen3-MoE with 8 of 64 experts active, for each implementation."""
    sizes |= {"num_experts": 64, "num_experts_per_tok": 8, "vocab_size": 2048}
    tokens = torch.randint(2048, (rows, length))
    runs = {}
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
    """Returns optforge's speed over each of the others, from the result of `expert_times`."""

    def gain(other: str) -> float:
        return statistics.median(theirs / ours for ours, theirs in zip(times["optforge"], times[other], strict=True))

    return [
        Target("64 experts: speed over transformers' loop", gain("loop"), 1.3),
        Target("64 experts: speed over transformers' grouped_mm", gain("grouped_mm"), 1),
    ]


def experts() -> None:
    """Prints the experts' times on this CPU."""
    times = expert_times("cpu", 4, 128, hidden_size=256, moe_intermediate_size=96, num_hidden_layers=4)
    print(*(f"{name}: {1e3 * statistics.median(each):.0f} ms" for name, each in times.items()), sep=", ", end="\n\n")
    print(target_table(expert_targets(times)))
