"""The fine-tuning suites of scripts/compare_peers, on SmolLM2 and a file of records.

Four suites race optforge against TRL (sft_contenders.py) in real tokens a second, which leave out the padding. Three
more count what unpadding, nf4 and 8-bit optimizer state save. The variable RECORDS names the file.
"""

import json
import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import optforge
from benchmarks.contenders import Work
from benchmarks.jobs import run_job
from benchmarks.race import Race, Target, entries_named
from benchmarks.sft_contenders import first_records
from optforge.checkpoint.reader import open_checkpoint
from optforge.checkpoint.weight_files import list_weights
from optforge.models.build import build_model
from optforge.recipe.settings import ModelSettings
from optforge.runtime import private
from optforge.techniques.blocks import find_blocks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ALPACA = Path(__file__).parents[3] / "shared/data/sft/alpaca_en_demo.json"


def records_work(lora: bool) -> Work:
    """Returns the workload. bf16 is TRL's default, and the fastest for both sides where the CPU has it."""
    records = Path(os.environ.get("RECORDS", _ALPACA)).absolute()
    if not records.is_file():
        raise SystemExit(f"{records} is missing. Set RECORDS to a file of chats or of prompts with answers.")
    precision = "bf16" if private.cpu_has_native(torch.bfloat16) else "fp32"
    return Work(SMOL, 8, 1024, precision, steps=8, records=str(records), lora=lora)


def _against_trl(lora: bool, rounds: int) -> list[Target]:
    """TRL has two ways to skip the padding, and the machine decides which is the faster. Both are run.

    Five records are about one packed row.
    """
    work = replace(records_work(lora), batch=5)
    kind = "LoRA" if lora else "full fine-tuning"
    ours = "optforge, packed"
    theirs = ["TRL, packed", "TRL, one record at a time"]
    race = Race(f"SmolLM2, {kind}, {work.precision}, real tokens", work, entries_named(ours, *theirs)).run(rounds)
    speed_bound = 2.5 if lora else 1.5
    targets = [race.target(f"{kind}: real tokens/s over {name}", ours, name, speed_bound) for name in theirs]
    fastest = race.fastest(theirs)
    targets.append(
        Target(f"{kind}: tensor peak over {fastest}", race.ratio(ours, fastest, "peak_bytes"), 1, at_most=True)
    )
    return targets


def trl_lora(rounds: int) -> list[Target]:
    """Races LoRA against TRL at its fastest."""
    return _against_trl(lora=True, rounds=rounds)


def trl_full(rounds: int) -> list[Target]:
    """Races full fine-tuning against TRL at its fastest."""
    return _against_trl(lora=False, rounds=rounds)


def trl_defaults(rounds: int) -> list[Target]:
    """Races LoRA against TRL's defaults. Both get the same batches, so their losses have to agree."""
    work = records_work(lora=True)
    race = Race(f"SmolLM2, LoRA, {work.precision}, real tokens", work, entries_named("optforge", "TRL")).run(rounds)
    return [race.target("LoRA: real tokens/s over TRL's defaults", "optforge", "TRL", 3)]


def trl_with_recipe(rounds: int) -> list[Target]:
    """Races TRL's trainer with a recipe against the same trainer without one.

    The recipe keeps its activations, so the trainer also runs without TRL's default checkpointing.
    """
    work = records_work(lora=False)
    ours = "SFTTrainer with a recipe"
    theirs = ("SFTTrainer, no checkpointing", "SFTTrainer")
    race = Race(f"SmolLM2, {work.precision}, real tokens", work, entries_named(ours, *theirs)).run(rounds)
    return [race.target(f"{ours}: real tokens/s over {other}", ours, other, 1.5) for other in theirs]


def unpadded_flops(rounds: int) -> list[Target]:
    """Counts the matmul FLOPs of an unpadded step, against those of a plain step on as many tokens with no padding."""
    work = records_work(lora=False)
    bundle = build_model(ModelSettings("hf", SMOL))
    records = first_records(work, bundle)
    inputs, target = records.batch(range(work.batch))
    real_tokens = int(records.real_tokens(range(work.batch)).sum())

    def flops_of_a_step(inputs: Any, target: Any, *overrides: str) -> int:
        recipe = optforge.load_recipe(*overrides)
        with optforge.apply_recipe(bundle.model, torch.optim.SGD, recipe, loss_fn=bundle.loss_fn, device="cpu") as run:
            run.step(inputs, target)
            with _MatmulFlops() as counted:
                run.step(inputs, target)
        return counted.total

    unpadded = flops_of_a_step(inputs, target)
    eight_tokens = inputs[:1, :8]
    plain = flops_of_a_step(eight_tokens, eight_tokens, "fusion=none") * real_tokens / 8
    return [
        Target("matmul FLOPs of an unpadded step over those of its real tokens", unpadded / plain, 1.1, at_most=True)
    ]


class _MatmulFlops(private.TorchDispatchMode):
    """Counts matmul FLOPs. torch's own counter reads the model's outputs, which would compute the logits."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() in ("aten::mm", "aten::addmm", "aten::addmm_"):
            self.total += 2 * args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def nf4_bytes(rounds: int) -> list[Target]:
    """Measures the frozen linear weights in nf4, and the peak of live tensors while they are loaded.

    Each read returns a copy, since a mapped file would count with its full size.
    """
    settings = ModelSettings("hf", SMOL, lora=16, meta=True)
    bundle = build_model(settings, half=True)
    linear = {name: weight.nbytes for name, weight in bundle.model.named_parameters() if "base_layer" in name}
    bf16_bytes = sum(linear.values())
    recipe = optforge.load_recipe("precision=bf16", "quantization=nf4")
    files = {name: each._replace(read=each.read().clone().clone) for name, each in list_weights(bundle.weights).items()}
    with optforge.track_memory("cpu") as memory:
        before = memory.allocated_bytes
        run = optforge.apply_recipe(bundle.model, torch.optim.AdamW, recipe, weights=files, device="cpu")
    with run:
        nf4_total = sum(bundle.model.get_parameter(name).nbytes for name in linear)
        frozen = {name: weight.nbytes for name, weight in bundle.model.named_parameters() if not weight.requires_grad}
    other_frozen_bytes = sum(nbytes for name, nbytes in frozen.items() if name not in linear)
    peak = memory.peak_bytes - before - other_frozen_bytes
    block_bytes = bf16_bytes / len(find_blocks(bundle.model))
    print(
        f"Linear weights: {bf16_bytes / 2**20:.1f} MiB in bf16, {nf4_total / 2**20:.1f} in nf4, "
        f"{peak / 2**20:.1f} at the peak."
    )
    return [
        Target("frozen linear weights in nf4 over bf16", nf4_total / bf16_bytes, 0.28, at_most=True),
        Target(
            "the same at the peak of loading, less one block", (peak - block_bytes) / bf16_bytes, 0.28, at_most=True
        ),
    ]


def adamw_8bit(rounds: int) -> list[Target]:
    """Trains LoRA for 200 steps with each AdamW, and compares the validation loss and the checkpoint's state."""
    work = records_work(lora=True)
    data = "data=text", f"data.path={json.dumps(work.records)}", "seq_len=192", "batch_size=2", "eval_every=null"
    model = "model=hf", f"model.name={SMOL}", "model.lora=16", "optimizer.lr=1e-3", f"precision={work.precision}"
    losses = {}
    state_bytes = {}
    for name in ("adamw", "adamw_8bit"):
        with tempfile.TemporaryDirectory() as folder:
            training = f"optimizer={name}", "steps=200", "eval_batches=null", f"save.dir={folder}"
            results = run_job(*model, *data, *training)
            checkpoint = open_checkpoint(folder)
            state_bytes[name] = 0
            for key, tensor in checkpoint.manifest["tensors"].items():
                if key.startswith("optimizer."):
                    state_bytes[name] += math.prod(tensor["shape"]) * checkpoint.dtype(key).itemsize
            size = sum(file["bytes"] for file in checkpoint.manifest["files"].values())
        losses[name] = results["metrics"]["val_loss"]
        print(f"{name}: validation loss {losses[name]:.4f}, checkpoint {size / 2**20:.1f} MiB", flush=True)
    loss_change = abs(losses["adamw_8bit"] / losses["adamw"] - 1)
    return [
        Target("adamw_8bit: state over AdamW's", state_bytes["adamw_8bit"] / state_bytes["adamw"], 0.27, at_most=True),
        Target("adamw_8bit: validation loss off AdamW's, %", 100 * loss_change, 1, at_most=True),
    ]


SUITES = (trl_lora, trl_full, trl_defaults, trl_with_recipe, unpadded_flops, nf4_bytes, adamw_8bit)
