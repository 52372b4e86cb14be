"""The fine-tuning suites of scripts/compare_peers: against TRL, and what unpadding, nf4 and 8-bit state save."""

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
from benchmarks.race import Entry, Race, Target
from benchmarks.sft_contenders import first_records
from optforge.checkpoint.reader import open_checkpoint
from optforge.checkpoint.weight_files import list_weights
from optforge.models.build import build_model
from optforge.recipe.job import ModelSettings
from optforge.runtime import private
from optforge.techniques.blocks import find_blocks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ALPACA = Path(__file__).parents[3] / "shared/data/sft/alpaca_en_demo.json"


def _work(lora: bool) -> Work:
    """bf16 is TRL's default, and the fastest for both where the CPU has it."""
    records = Path(os.environ.get("RECORDS", _ALPACA)).absolute()
    if not records.is_file():
        raise SystemExit(f"{records} is missing. Set RECORDS to a file of chats or of prompts with answers.")
    precision = "bf16" if private.cpu_has_native(torch.bfloat16) else "fp32"
    return Work(SMOL, 8, 1024, precision, steps=8, records=str(records), lora=lora)


def _against_trl(lora: bool, rounds: int) -> list[Target]:
    """TRL has two ways to skip the padding, and the machine decides which is the faster. Both are run.

    Five records are about one packed row.
    """
    work = replace(_work(lora), batch=5)
    kind = "LoRA" if lora else "full fine-tuning"
    ours = "optforge, packed"
    theirs = ["TRL, packed", "TRL, one record at a time"]
    entries = {name: Entry(name) for name in (ours, *theirs)}
    race = Race(f"SmolLM2, {kind}, {work.precision}, real tokens", work, entries)
    print(race.run(rounds).table(), flush=True)
    fastest = race.fastest(theirs)
    return [
        *(race.target(f"{kind}: real tokens/s over {name}", ours, name, 2.5 if lora else 1.5) for name in theirs),
        Target(f"{kind}: tensor peak over {fastest}", race.ratio(ours, fastest, "peak_bytes"), 1, True),
    ]


def trl_lora(rounds: int) -> list[Target]:
    return _against_trl(True, rounds)


def trl_full(rounds: int) -> list[Target]:
    return _against_trl(False, rounds)


def trl_defaults(rounds: int) -> list[Target]:
    """Both sides get the same batches, so their losses have to agree."""
    work = _work(True)
    entries = {name: Entry(name) for name in ("optforge", "TRL")}
    race = Race(f"SmolLM2, LoRA, {work.precision}, real tokens", work, entries)
    print(race.run(rounds).table(), flush=True)
    return [race.target("LoRA: real tokens/s over TRL's defaults", "optforge", "TRL", 3)]


def trl_with_recipe(rounds: int) -> list[Target]:
    """The recipe keeps its activations, so the trainer also runs without TRL's default checkpointing."""
    work, names = _work(False), ("SFTTrainer with a recipe", "SFTTrainer, no checkpointing", "SFTTrainer")
    race = Race(f"SmolLM2, {work.precision}, real tokens", work, {name: Entry(name) for name in names})
    print(race.run(rounds).table(), flush=True)
    return [race.target(f"{names[0]}: real tokens/s over {other}", names[0], other, 1.5) for other in names[1:]]


def unpadded_flops(rounds: int) -> list[Target]:
    """Against a plain step's matmuls on as many tokens with no padding."""
    work, flops = _work(False), []
    bundle = build_model(ModelSettings("hf", SMOL))
    records = first_records(work, bundle)
    inputs, target = records.batch(range(work.batch))
    real = int(records.real_tokens(range(work.batch)).sum())
    for overrides, batch, scale in (((), (inputs, target), 1), (("fusion=none",), (inputs[:1, :8],) * 2, real / 8)):
        recipe, options = optforge.load_recipe(*overrides), {"loss_fn": bundle.loss_fn, "device": "cpu"}
        with optforge.apply_recipe(bundle.model, torch.optim.SGD, recipe, **options) as run:
            run.step(*batch)
            with _MatmulFlops() as counted:
                run.step(*batch)
        flops.append(scale * counted.total)
    return [Target("matmul FLOPs of an unpadded step over those of its real tokens", flops[0] / flops[1], 1.1, True)]


class _MatmulFlops(private.TorchDispatchMode):
    """torch's FlopCounterMode reads the model's outputs, which makes it compute the logits."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() in ("aten::mm", "aten::addmm", "aten::addmm_"):
            self.total += 2 * args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def nf4_bytes(rounds: int) -> list[Target]:
    """The peak is that of live tensors. A copy stands in for each read, since a mapped file would count whole."""
    settings = ModelSettings("hf", SMOL, lora=16, meta=True)
    bundle = build_model(settings, half=True)
    linear = {name: w.nbytes for name, w in bundle.model.named_parameters() if "base_layer" in name}
    whole, recipe = sum(linear.values()), optforge.load_recipe("precision=bf16", "quantization=nf4")
    files = {name: each._replace(read=each.read().clone().clone) for name, each in list_weights(bundle.weights).items()}
    with optforge.track_memory("cpu") as memory:
        before = memory.allocated_bytes
        run = optforge.apply_recipe(bundle.model, torch.optim.AdamW, recipe, weights=files, device="cpu")
    with run:
        packed = sum(bundle.model.get_parameter(name).nbytes for name in linear)
        others = sum(
            w.nbytes for name, w in bundle.model.named_parameters() if name not in linear and not w.requires_grad
        )
    peak = memory.peak_bytes - before - others
    block = whole / len(find_blocks(bundle.model))
    print(
        f"Linear weights: {whole / 2**20:.1f} MiB in bf16, {packed / 2**20:.1f} in nf4, {peak / 2**20:.1f} at the peak."
    )
    return [
        Target("frozen linear weights in nf4 over bf16", packed / whole, 0.28, True),
        Target("the same at the peak of loading, less one block", (peak - block) / whole, 0.28, True),
    ]


def adamw_8bit(rounds: int) -> list[Target]:
    """LoRA for 200 steps of two records, cut to 192 tokens. The state's bytes are those in the checkpoint."""
    work, losses, states = _work(True), [], []
    data = "data=text", f"data.path={json.dumps(work.records)}", "seq_len=192", "batch_size=2", "eval_every=null"
    model = "model=hf", f"model.name={SMOL}", "model.lora=16", "optimizer.lr=1e-3", f"precision={work.precision}"
    for name in ("adamw", "adamw_8bit"):
        with tempfile.TemporaryDirectory() as folder:
            results = run_job(
                *model, *data, f"optimizer={name}", "steps=200", "eval_batches=null", f"save.dir={folder}"
            )
            checkpoint = open_checkpoint(folder)
            keys = [key for key in checkpoint.manifest["tensors"] if key.startswith("optimizer.")]
            states.append(
                sum(math.prod(checkpoint.manifest["tensors"][k]["shape"]) * checkpoint.dtype(k).itemsize for k in keys)
            )
            size = sum(file["bytes"] for file in checkpoint.manifest["files"].values())
        losses.append(results["metrics"]["val_loss"])
        print(f"{name}: validation loss {losses[-1]:.4f}, checkpoint {size / 2**20:.1f} MiB", flush=True)
    return [
        Target("adamw_8bit: state over AdamW's", states[1] / states[0], 0.27, True),
        Target("adamw_8bit: validation loss off AdamW's, %", 100 * abs(losses[1] / losses[0] - 1), 1, True),
    ]


SUITES = (trl_lora, trl_full, trl_defaults, trl_with_recipe, unpadded_flops, nf4_bytes, adamw_8bit)
