"""The rows of scripts/gpu_check for recent families: a mixture captured as a graph, and the races against TRL.

The races are those of family_races.py, with batches that are large enough for a GPU.
"""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from importlib import util
from typing import Any, NamedTuple

import torch

import optforge
from benchmarks import family_races
from benchmarks.fine_tuning import records_work
from benchmarks.race import Target
from optforge.losses.builtin import token_loss
from optforge.models.partial import add_lora
from optforge.runtime.clock import time_ms

_VOCABULARY = 512
_WARM_UPS = 5
_TIMED_STEPS = 10
_RECORDS_IN_A_BATCH = 40  # They fill about eight packed rows.


class _Trained(NamedTuple):
    step_ms: float
    losses: list[float]
    replays: int


def _train_mixture(sizes: dict[str, Any], length: int, *overrides: str) -> _Trained:
    """Trains LoRA on a Qwen3-MoE. Each step has other tokens, so a graph that kept its routing would show."""
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(vocab_size=_VOCABULARY, use_cache=False, **sizes)
    model = add_lora(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), 16, "causal")
    batches = iter(torch.randint(_VOCABULARY, (_WARM_UPS + _TIMED_STEPS, 1, length)))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4)
    recipe = optforge.load_recipe("precision=bf16", *overrides)
    losses = []
    with optforge.apply_recipe(model, optimizer, recipe, loss_fn=token_loss, device="cuda") as run:

        def step() -> None:
            tokens = next(batches)
            losses.append(run.step(tokens, tokens).loss.clone())

        times = time_ms(step, torch.device("cuda"), _WARM_UPS + _TIMED_STEPS)
        replays = run.applied.get("replays", 0)
    return _Trained(statistics.median(times[_WARM_UPS:]), [loss.item() for loss in losses], replays)


def captured_mixture(sizes: dict[str, Any], length: int) -> Iterator[Target]:
    """Yields whether a mixture's steps are replayed from a CUDA graph, give the same losses, and are faster."""
    for name, overrides in (("LoRA", ()), ("QLoRA", ("quantization=nf4",))):
        plain = _train_mixture(sizes, length, *overrides)
        captured = _train_mixture(sizes, length, *overrides, "cuda_graphs=step")
        pairs = zip(captured.losses, plain.losses, strict=True)
        percent = 100 * max(abs(found / expected - 1) for found, expected in pairs)
        what = f"Qwen3-MoE, {name}, as a CUDA graph"
        yield Target(f"{what}: replayed steps", captured.replays, _TIMED_STEPS)
        yield Target(f"{what}: largest change of a loss, in %", percent, 0.05, at_most=True)
        yield Target(f"{what}: speed over no graph", plain.step_ms / captured.step_ms, 1)


def gpu_mixture(rounds: int) -> Iterator[Target]:
    return captured_mixture(family_races.SIZES["qwen3_moe"], length=1024)


def gpu_families(rounds: int) -> Iterator[Target]:
    if not util.find_spec("trl"):
        raise SystemExit("These races need TRL, which is too large for a bundle. Run: pip install trl")
    work = replace(records_work(lora=True), precision="bf16", device="cuda", batch=_RECORDS_IN_A_BATCH)
    for model_type in family_races.SIZES:
        yield from family_races.against_trl(model_type, work, rounds)
