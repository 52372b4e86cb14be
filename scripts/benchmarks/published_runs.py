"""Rebuilds the published training runs of runs.csv as workloads, for estimates.py.

A run is a row of that file. It becomes the model, batch, optimizer and recipe that run the same operators as its source
did. The rows of the table of errors are made here too.
"""

import csv
import os
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import functional as F

import optforge
from optforge.estimate.estimator import Estimator
from optforge.estimate.simulated_step import SimulatedStep
from optforge.estimate.workload import Workload
from optforge.models.gpt import Gpt, GptConfig
from optforge.models.presets import build_preset
from optforge.recipe.hardware import hardware_table
from optforge.recipe.settings import ModelSettings
from optforge.training.model_options import ModelOptions

Run = dict[str, str]


class RunError(NamedTuple):
    """The relative error of one estimate, and the name of its run."""

    error: float
    run: str


class Row(NamedTuple):
    """A row of the table of errors. `bound` and `result` are empty for a figure that has no target."""

    figure: str
    runs: str
    value: str
    bound: str
    result: str
    remark: str


GPUS = {
    "H100-SXM-80GB": hardware_table()["h100"],
    "A100-SXM-80GB": hardware_table()["a100"],
    "A100-SXM-40GB": hardware_table()["a100_40gb"],
    "H100-96GB-HBM2e-500W": replace(hardware_table()["h100"], memory_gb=95, memory_gb_per_s=2400, arithmetic_speed=0.8),
}
GPUS |= {"A100": GPUS["A100-SXM-80GB"], "A100-80GB": GPUS["A100-SXM-80GB"], "H100": GPUS["H100-96GB-HBM2e-500W"]}
GPUS |= {name: hardware_table()[name.lower().replace("-", "")] for name in ("H200", "B200", "MI300X", "RTX-4090")}
# Each model has its preset, and the classes that its source checkpoints.
_PRESETS = {
    "llama-3.2-1b": ("llama32_1b", "LlamaMLP,LlamaRMSNorm"),
    "gpt2-large": ("gpt2_large", ""),
    "t5-large": ("t5_large", "T5LayerFF,T5LayerNorm"),
    "vit-h14-224": ("vit_h14", "Block"),
    "convnextv2-huge": ("convnextv2_huge", "GlobalResponseNormMlp"),
}
_CHECKPOINTING = {"none": "none", "block": "full"}
_PRECISIONS = {"fp32": "fp32", "amp_fp16": "fp16", "fp16": "fp16_true"}
# Each size of MPT has its layers, its width and its heads.
_MPT = {
    "125m": (12, 768, 12),
    "350m": (24, 1024, 16),
    "760m": (24, 1536, 12),
    "1b": (24, 2048, 16),
    "3b": (32, 2560, 20),
    "7b": (32, 4096, 32),
    "13b": (40, 5120, 40),
    "30b": (48, 7168, 56),
    "70b": (80, 8192, 64),
}


def read_runs(file: Path) -> list[Run]:
    """Returns the rows of a CSV file of runs."""
    with file.open() as lines:
        return list(csv.DictReader(lines))


def error_row(figure: str, errors: list[RunError], bound: float | None = None) -> Row:
    """Returns the row with the mean absolute error, which may be `bound` percent at most, and the worst run."""
    mean = statistics.mean(abs(each.error) for each in errors)
    worst = max(errors, key=lambda each: abs(each.error))
    row = Row(figure, str(len(errors)), f"{mean:.2%}", "", "", f"{worst.error:+.1%} {worst.run}")
    if bound is None:
        return row
    return row._replace(bound=f"{bound:g}%", result="met" if 100 * mean <= bound else "MISSED")


def share_row(figure: str, right: list[bool], least: float | None, remark: str) -> Row:
    """Returns the row with the share of runs that were judged `right`, which has to be `least` percent or more."""
    share = statistics.mean(right)
    row = Row(figure, str(len(right)), f"{share:.1%}", "", "", remark)
    if least is None:
        return row
    return row._replace(bound=f">= {least:g}%", result="met" if 100 * share >= least else "MISSED")


def rebuilt(run: Run) -> tuple[Workload, optforge.Recipe]:
    """Returns the workload and the recipe that stand for a run."""
    return _on_one_gpu(run) if run["suite"].startswith("mre") else _sharded(run)


def step_of(run: Run, estimator: Estimator, recipe: optforge.Recipe) -> SimulatedStep:
    """Returns the run's simulated step, adjusted where its framework differs from optforge."""
    with mock.patch.dict(os.environ, TORCH_CUDNN_SDPA_DEPRIORITIZED="1"):  # Their torch tried flash attention first.
        step = estimator.step(recipe, int(run["n_gpus"]))
    if not run["suite"].startswith("mre"):  # They gather in bf16 from fp32 shards.
        step.simulation.shard_widening = 2
        step.simulation.reduce_widening = 1 if "PURE" in run["variant"] else 2
    return step


def _on_one_gpu(run: Run) -> tuple[Workload, optforge.Recipe]:
    (preset, classes) = _PRESETS[run["model"]]
    size = int(run["global_batch"])
    overrides = ["fusion=none", f"precision={_PRECISIONS[run['precision']]}"]
    if run["ac"] != "none":
        overrides += ["checkpointing=full", f"checkpointing.modules=[{classes}]"]

    def make_model() -> Any:
        model = build_preset(ModelSettings("preset", preset)).model
        if hasattr(model, "base_model") and not hasattr(model, "get_decoder"):
            # These runs are rebuilt on their own transformers 4, where not every model has this method yet.
            type(model).get_decoder = lambda self: self.base_model
        if hasattr(model, "base_model") and not hasattr(model.base_model, "input_modalities"):
            model.base_model.input_modalities = "text"  # Nor does a model there say what it reads.
        return model.half() if run["precision"] == "fp16" else model

    def take(count: int) -> tuple[Any, Any]:
        if run["seq_len"]:
            ids = torch.ones(count, int(run["seq_len"]), dtype=torch.int64)
            return {"input_ids": ids, "labels": ids.clone(), "use_cache": True}, None
        dtype = torch.float16 if run["precision"] == "fp16" else torch.float32
        return torch.zeros(count, 3, 224, 224, dtype=dtype), torch.zeros(count, dtype=torch.int64)

    def adam(weights: Any) -> torch.optim.Adam:
        return torch.optim.Adam(weights, 1e-4, eps=1e-6, weight_decay=1e-4 if run["seq_len"] else 0)

    options = ModelOptions(None if run["seq_len"] else F.cross_entropy)
    return Workload(make_model, take, size, adam, options), optforge.load_recipe(*overrides)


def _sharded(run: Run) -> tuple[Workload, optforge.Recipe]:
    length = int(run["seq_len"])
    overrides = [
        "fusion=none",
        "precision=bf16_true",
        "sharding=full",
        "clip_norm=1",
        f"micro_batch={run['micro_batch']}",
    ]
    overrides.append(f"checkpointing={_CHECKPOINTING[run['ac']]}")

    def make_model() -> Any:
        return Gpt(GptConfig(50368, length, *_MPT[run["model"].removeprefix("mpt-")]))

    def loss_fn(output: Any, target: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.cross_entropy(output.flatten(0, 1), target.flatten())

    def take(count: int) -> tuple[Any, Any]:
        return torch.ones(count, length, dtype=torch.int64), torch.ones(count, length, dtype=torch.int64)

    def adamw(weights: Any) -> torch.optim.AdamW:
        return torch.optim.AdamW(weights, foreach=False)

    workload = Workload(make_model, take, int(run["global_batch"]), adamw, ModelOptions(loss_fn))
    return workload, optforge.load_recipe(*overrides)
