"""Learns from a few gradients of the first batch which plain loop a model can be held to.

The plain loop normally takes each batch in one piece. That is a fair reference only if the model draws no random
numbers and treats each sample on its own.
"""

import torch
from torch import Tensor, nn

from optforge.batches.micro_batches import MicroBatch, samples_in
from optforge.runtime.randomness import random_state
from optforge.tracing.coupling import coupling_in_gradients
from optforge.verify.plain_loop import batch_loss
from optforge.verify.trials import Split, Trials

_ELEMENTS_PER_PARAMETER = 4096


def is_random(trials: Trials, model: nn.Module) -> bool:
    """Returns whether the model's gradient depends on random numbers, even with its dropout off."""
    state_before = random_state(trials.world.device)
    full_batch = trials.micro_batches(model, trials.batches[0], Split())
    first = _sampled_gradient(trials, model, full_batch)
    state_after = random_state(trials.world.device)
    generators = [name for name, state in state_before.items() if isinstance(state, Tensor)]
    if all(torch.equal(state_before[name], state_after[name]) for name in generators):
        return False
    # Some models draw a number that they then do not use.
    second = _sampled_gradient(trials, model, full_batch)
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-6 * float(first.abs().max()))


def couples_samples(trials: Trials, model: nn.Module) -> bool:
    """Returns whether the samples of a batch affect each other, as under BatchNorm or a contrastive loss."""
    batch = trials.batches[0]
    if samples_in(*batch) < 2:
        return False
    full_batch = trials.micro_batches(model, batch, Split())
    halves = trials.micro_batches(model, batch, Split(data_ranks=2))
    of_full_batch = _sampled_gradient(trials, model, full_batch)
    try:
        of_each_half = [_sampled_gradient(trials, model, [half]) for half in halves]
        of_weighted_halves = _sampled_gradient(trials, model, halves)
    except ValueError:  # BatchNorm refuses a single sample.
        return True
    return coupling_in_gradients(of_full_batch, of_each_half, of_weighted_halves)


def _sampled_gradient(trials: Trials, model: nn.Module, micro_batches: list[MicroBatch]) -> Tensor:
    """Returns evenly spaced elements of each parameter's gradient, as one float64 vector on the CPU."""
    model.zero_grad()
    batch_loss(trials, model, micro_batches, trials.new_loss_fn())
    samples = []
    for weight in model.parameters():
        if not weight.requires_grad:
            continue
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        stride = weight.numel() // _ELEMENTS_PER_PARAMETER + 1
        samples.append(gradient.flatten()[::stride].real.cpu().double())
    return torch.cat(samples)
