"""Runs a few steps of a job whose model has a config and no weights, and returns the allocator's peaks.

The model is built as the command line builds it, on the meta device. The run then reads each weight from the host, as
it does from a file. All of them are zero, in memory that is never written, so the host needs almost none.
"""

from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from omegaconf import OmegaConf

import optforge
from optforge.jobs.job_workload import samples_of
from optforge.jobs.optimization import make_optimizer
from optforge.jobs.settle import settled_job
from optforge.methods.method import load_method
from optforge.models.build import adapt, build_source
from optforge.models.source_loading import weights_on_meta
from optforge.parallel import placement
from optforge.parallel.stored_weights import Stored
from optforge.recipe.loading import compose_config

_STEPS = 3


def _zeros(shape: torch.Size) -> Stored:
    def read() -> torch.Tensor:
        return torch.from_numpy(np.zeros(shape, np.int16)).view(torch.bfloat16)

    return Stored(tuple(shape), torch.bfloat16, read)


def measure_peaks(overrides: list[str]) -> dict[str, int]:
    """Returns the bytes that were allocated and reserved at most, from loading to the last step."""
    config: Any = OmegaConf.to_container(compose_config("config", overrides), resolve=True)
    job, _ = settled_job(config, overrides, in_sweep=False)
    settings = replace(job.model, pretrained=False, meta=False)
    with weights_on_meta():
        bundle = build_source(settings)
    weights = {name: _zeros(weight.shape) for name, weight in bundle.model.named_parameters()}
    adapt(bundle, settings, checkpoint=None)
    bundle.loss_fn = load_method(job.method).make_loss(bundle, {})
    batch = samples_of(job, replace(bundle.interface, tokenizer=None)).batch(range(job.batch_size))
    optimizer = make_optimizer(job, bundle.model.parameters())

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    # The host sums each weight for the checkpoints, which would take minutes here and no memory of the GPU.
    with mock.patch.object(placement, "checksum_of", lambda weight: 0):
        run = optforge.apply_recipe(
            bundle.model, optimizer, job.recipe, loss_fn=bundle.loss_fn, weights=weights, device="cuda"
        )
    with run:
        for _ in range(_STEPS):
            run.step(*batch)
        # gpt-oss clamps its activation, for which there is no kernel on any GPU.
        not_fused = {name: why for name, why in run.applied.get("not_fused", {}).items() if name != "gated_mlp"}
        if not_fused:
            raise SystemExit(f"This is not the fused step: {not_fused}")
    return {
        "peak_active_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
    }
