"""A model with what it takes to train it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from optforge.interface import Interface


@dataclass
class Built:
    model: nn.Module
    interface: Interface
    loss_fn: Callable[[Any, Any], Any] | None
    weights: Path | None = None  # where a model on the meta device loads from


def token_loss(output: Any, target: Tensor) -> Tensor:
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.float().flatten(0, -2), target.flatten())


def class_loss(output: Any, target: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    logits = getattr(output, "logits", output).float()
    return F.cross_entropy(logits, target), {"accuracy": (logits.argmax(-1) == target).float().mean()}
