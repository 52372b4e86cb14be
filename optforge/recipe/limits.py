"""Refuses sizes that are far past anything that is trained.

Such a size is a slip of the finger, and it would fill the machine's memory before it failed.

`job` is a `Job` throughout. Its type cannot be named here, because job.py imports this module.
"""

import math
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optforge.errors import RecipeError

LONGEST_SEQUENCE = 2**24
_MOST_SAMPLES = 2**22
_MOST_TOKENS = 2**30
_MOST_LAYERS = 2**12
_MOST_LOCAL_RANKS = 64
_LIMITS = {
    "batch_size": _MOST_SAMPLES,
    "bench.train_batches": _MOST_SAMPLES,
    "bench.decode_batches": _MOST_SAMPLES,
    "bench.accumulation": 2**16,
    "seq_len": LONGEST_SEQUENCE,
    "generate.new_tokens": LONGEST_SEQUENCE,
    "bench.new_tokens": LONGEST_SEQUENCE,
    "image_size": 2**14,
    "ranks": 2**20,
    "verify.steps": 2**14,
    "data.samples": 2**30,
    "data.workers": 2**8,
    "model.layers": _MOST_LAYERS,
    "model.lora": 2**14,
}
# A model's config gives its depth under a key that ends in one of these words, such as num_hidden_layers or n_layer.
_DEPTH_WORDS = ("layers", "layer", "depth", "depths")


class _Setting(NamedTuple):
    key: str
    value: object  # Only an int, or a list of them, is checked.
    limit: int


def check_limits(job: Any) -> None:
    """Refuses a job with a setting past its limit, or with too many tokens in a batch."""
    for key, value, limit in _limited_settings(job):
        sizes = value if isinstance(value, list | tuple) else [value]
        for size in sizes:
            if isinstance(size, int) and size > limit:
                raise RecipeError(f"{key}={size} is past the limit of {limit:,}. Use a smaller one.")

    if job.task == "bench":
        batch_key = "bench.train_batches"
        samples = max(job.bench.train_batches, default=0) * job.bench.accumulation
    else:
        batch_key = "batch_size"
        samples = job.batch_size
    if samples * job.seq_len > _MOST_TOKENS:
        raise RecipeError(
            f"A batch of {samples:,} x {job.seq_len:,} tokens is past the limit of {_MOST_TOKENS:,}. "
            f"Use a smaller {batch_key} or seq_len."
        )


def check_local_ranks(job: Any) -> None:
    """Refuses to start more ranks than one machine can hold. Each is a process with its own copy of torch."""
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
    limit = max(_MOST_LOCAL_RANKS, os.cpu_count() or 1)
    if ranks > limit:
        settings = " with ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
        raise RecipeError(
            f"{settings} is past the limit of {limit} ranks on one machine. Use fewer, spread them over machines "
            "with torchrun, or predict the job with task=estimate."
        )


def _limited_settings(job: Any) -> Iterator[_Setting]:
    for key, limit in _LIMITS.items():
        yield _Setting(key, operator.attrgetter(key)(job), limit)
    recipe = job.recipe
    if recipe.pipeline.is_on:
        yield _Setting("pipeline.stages", recipe.pipeline.stages, _MOST_LAYERS)
        yield _Setting("pipeline.chunks", recipe.pipeline.chunks, _MOST_LAYERS)
    if isinstance(job.model.lora, dict):
        yield _Setting("model.lora.r", job.model.lora.get("r"), _LIMITS["model.lora"])
    yield _Setting("tensor_parallel", recipe.tensor_parallel, _LIMITS["ranks"])
    yield _Setting("context_parallel", recipe.context_parallel, _LIMITS["ranks"])
    yield from _depths(job.model.config, "model.config")


def _depths(config: Mapping[str, Any], prefix: str) -> Iterator[_Setting]:
    for key, value in config.items():
        last_word = str(key).rpartition("_")[2]
        if isinstance(value, Mapping):
            yield from _depths(value, f"{prefix}.{key}")
        elif last_word in _DEPTH_WORDS:
            yield _Setting(f"{prefix}.{key}", value, _MOST_LAYERS)
