"""The losses of the built-in jobs."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F


def token_loss(output: Any, target: Tensor) -> Tensor:
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.float().flatten(0, -2), target.flatten())


vars(token_loss)["reads_labelled_only"] = True  # so that no step has to find that out before padding is left out


def class_loss(output: Any, target: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    logits = getattr(output, "logits", output).float()
    return F.cross_entropy(logits, target), {"accuracy": (logits.argmax(-1) == target).float().mean()}


def token_and_balancing_loss(weight: float, output: Any, target: Tensor) -> tuple[Tensor, dict[str, Any]]:
    return token_loss(output, target) + weight * output.aux_loss, {"balancing_loss": output.aux_loss.detach()}


def seq2seq_loss(output: Any, target: None) -> Tensor:
    """Returns the loss that an encoder-decoder model has computed from the `labels` among its inputs."""
    return output.loss
