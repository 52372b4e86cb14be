"""The optimizer and the learning rate schedule that a job's settings name."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.muon import Muon, by_hidden_matrices
from optforge.recipe.job import Job
from optforge.recipe.settings import ScheduleSettings
from optforge.recipe.targets import call_target

_ADAMS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "adamw_8bit": AdamW8bit}


def make_optimizer(job: Job, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """Builds the job's optimizer over the parameters that train. Biases and norms get no weight decay."""
    settings = job.optimizer
    weights = [weight for weight in parameters if weight.requires_grad]
    groups: list[dict[str, Any]] = [{"params": weights}]
    if settings.weight_decay is not None:
        groups = [
            {"params": [weight for weight in weights if weight.ndim >= 2], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
        ]
    groups = [group for group in groups if group["params"]]

    if settings.kind == "custom":
        return call_target(str(settings._target_), "optimizer", settings.arguments, groups, lr=settings.lr)
    if settings.kind == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.momentum)
    eps = settings.eps or (1e-4 if job.recipe.precision.stores_fp16 else 1e-8)  # 1e-8 is zero in fp16.
    if settings.kind == "muon":
        return Muon(
            by_hidden_matrices(groups),
            lr=settings.lr,
            momentum=settings.momentum,
            betas=settings.betas,
            eps=eps,
            dtype=None if job.recipe.precision.in_half else torch.float32,  # None is the fastest on the device.
        )
    return _ADAMS[settings.kind](groups, lr=settings.lr, betas=settings.betas, eps=eps)


def make_scheduler(settings: ScheduleSettings, optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    """Builds the schedule of a training of `steps`: a linear warm-up, and then the decay that the settings name."""
    warmup = settings.warmup_steps(steps)
    steps_after_warmup = max(1, steps - warmup)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        done = min(1, (step - warmup) / steps_after_warmup)
        if settings.kind == "cosine":
            return (1 + math.cos(math.pi * done)) / 2
        if settings.kind == "linear":
            return 1 - done
        if settings.kind == "wsd":  # Warm-up, stable, decay: the rate holds until the last steps, and falls linearly.
            return min(1, (1 - done) * steps_after_warmup / max(1, settings.decay * steps))
        return 1.0

    return LambdaLR(optimizer, factor)
