"""A model with what it takes to train it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from optforge.interface import Interface


@dataclass
class Provenance:
    """Where a model's weights came from. The names are those without adapters."""

    name: str | None = None  # from which transformers builds the same model, if it can
    revision: str | None = None
    location: tuple[str, str | None] | None = None  # its folder or hub id and its revision, even if this one differs
    changed_keys: tuple[str, ...] = ()  # of its config
    has_own_tokenizer: bool = True
    config: dict[str, Any] = field(default_factory=dict)  # its config.json, as it is written there
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # as stored there
    new: set[str] = field(default_factory=set)  # the weights that it lacks, or has in another shape
    grown: set[str] = field(default_factory=set)  # those of them that have rows for added tokens
    published_dtype: torch.dtype | None = None  # of the weights that random ones stand in for
    origin: str | None = None  # the published model, even if this one differs from it
    files: str | None = None  # the folder of its safetensors, if they have the names and shapes of this model
    unchanged: set[str] = field(default_factory=set)  # the weights that are known to be its own, unless `new`
    rounded: dict[str, int] = field(
        default_factory=dict
    )  # those of them that a checkpoint had quantized, with their bits


@dataclass
class ModelBundle:
    model: nn.Module
    interface: Interface
    loss_fn: Callable[[Any, Any], Any] | None
    weights: Any = None  # where a model on the meta device loads from
    source: Provenance = field(default_factory=Provenance)
    stop_ids: tuple[int, ...] = ()  # of its generation config
    answers: bool = False  # whether it is known to have been trained on prompts and their answers
