"""Sizes past anything that is trained. They are slips of the finger, which would fill the memory before they failed."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from optforge.errors import RecipeError

LONGEST_SEQUENCE = 2**24
_SAMPLES = 2**22
_TOKENS = 2**30
_LAYERS = 2**12
_LOCAL_RANKS = 64
_LIMITS = {
    "batch_size": _SAMPLES,
    "bench.train_batches": _SAMPLES,
    "bench.decode_batches": _SAMPLES,
    "bench.accumulation": 2**16,
    "seq_len": LONGEST_SEQUENCE,
    "generate.new_tokens": LONGEST_SEQUENCE,
    "bench.new_tokens": LONGEST_SEQUENCE,
    "image_size": 2**14,
    "ranks": 2**20,
    "verify.steps": 2**14,
    "data.samples": 2**30,
    "data.workers": 2**8,
    "model.layers": _LAYERS,
    "model.lora": 2**14,
}
_DEPTH_KEYS = ("layers", "layer", "depth", "depths")  # the last word of num_hidden_layers, n_layer and their like


def check_limits(job: Any) -> None:
    for key, value, limit in _sizes(job):
        for size in value if isinstance(value, list | tuple) else [value]:
            if isinstance(size, int) and size > limit:
                raise RecipeError(f"{key}={size} is past the limit of {limit:,}. Use a smaller one.")
    key, samples = "batch_size", job.batch_size
    if job.task == "bench":
        key, samples = "bench.train_batches", max(job.bench.train_batches, default=0) * job.bench.accumulation
    if samples * job.seq_len > _TOKENS:
        raise RecipeError(
            f"A batch of {samples:,} x {job.seq_len:,} tokens is past the limit of {_TOKENS:,}. "
            f"Use a smaller {key} or seq_len."
        )


def check_local_ranks(job: Any) -> None:
    """Each rank is a process with its own copy of torch."""
    recipe = job.recipe
    if job.ranks == "auto":
        sizes = {
            "pipeline.stages": recipe.pipeline.depth,
            "tensor_parallel": recipe.tensor_parallel,
            "context_parallel": recipe.context_parallel,
        }
    else:
        sizes = {"ranks": job.ranks}
    ranks = math.prod(sizes.values())
    limit = max(_LOCAL_RANKS, os.cpu_count() or 1)
    if ranks > limit:
        settings = " with ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
        raise RecipeError(
            f"{settings} is past the limit of {limit} ranks on one machine. Use fewer, spread them over machines "
            "with torchrun, or predict the job with task=estimate."
        )


def _sizes(job: Any) -> Iterator[tuple[str, Any, int]]:
    for key, limit in _LIMITS.items():
        group, _, name = key.rpartition(".")
        yield key, getattr(getattr(job, group) if group else job, name), limit
    if job.recipe.pipeline.is_on:
        yield "pipeline.stages", job.recipe.pipeline.stages, _LAYERS
        yield "pipeline.chunks", job.recipe.pipeline.chunks, _LAYERS
    if isinstance(job.model.lora, dict):
        yield "model.lora.r", job.model.lora.get("r"), _LIMITS["model.lora"]
    yield "tensor_parallel", job.recipe.tensor_parallel, _LIMITS["ranks"]
    yield "context_parallel", job.recipe.context_parallel, _LIMITS["ranks"]
    yield from _depths(job.model.config, "model.config")


def _depths(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _depths(value, f"{prefix}.{key}")
        elif str(key).rpartition("_")[2] in _DEPTH_KEYS:
            yield f"{prefix}.{key}", value, _LAYERS
