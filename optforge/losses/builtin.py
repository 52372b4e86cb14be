"""The losses of the built-in jobs. Each states how many items it averages, so nothing has to infer that."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from optforge.batches.counts import Count, states_count, valid_labels
from optforge.batches.micro_batches import samples_in
from optforge.losses.scoring import loss_of_model


def count_targets(inputs: Any, target: Tensor) -> Count:
    """Counts the entries of the target that are not ignored: the valid tokens, or the samples of a classifier."""
    return valid_labels(target)


def count_input_labels(inputs: Any, target: None) -> Count:
    """Counts the valid tokens of the `labels` among the inputs. Inputs with no labels have none."""
    if not isinstance(inputs, Mapping) or inputs.get("labels") is None:
        return 0
    return valid_labels(inputs["labels"])


@states_count(count_targets)
def token_loss(output: Any, target: Tensor) -> Tensor:
    """Returns the mean cross-entropy over the valid tokens. For a causal model, the target is already shifted."""
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.float().flatten(0, -2), target.flatten())


# Unpadding may leave out the positions with no label only if the loss never reads them. This saves it finding out.
vars(token_loss)["reads_labelled_only"] = True


@states_count(count_targets)
def class_loss(output: Any, target: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the mean cross-entropy over the samples, and their accuracy."""
    logits = getattr(output, "logits", output).float()
    loss = F.cross_entropy(logits, target)
    accuracy = (logits.argmax(-1) == target).float().mean()
    return loss, {"accuracy": accuracy}


@states_count(count_targets)
def token_and_balancing_loss(weight: float, output: Any, target: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns `token_loss` plus `weight` times the load-balancing loss of a mixture of experts, and that loss.

    The balancing loss is each micro-batch's own, and is weighted by the micro-batch's valid tokens like the rest.
    """
    loss = token_loss(output, target) + weight * output.aux_loss
    return loss, {"balancing_loss": output.aux_loss.detach()}


@states_count(count_input_labels)
def seq2seq_loss(output: Any, target: None) -> Tensor:
    """Returns the mean cross-entropy that an encoder-decoder model has computed from the `labels` among its inputs."""
    return loss_of_model(output)


@states_count(samples_in)
def image_text_loss(output: Any, target: None) -> Tensor:
    """Returns the contrastive loss that a model such as CLIP has computed, which is a mean over its samples.

    The negatives of a sample are only the others of its own micro-batch, so a split batch needs `allow_resplit`.
    """
    return loss_of_model(output)
