"""Takes gradients of a model, to learn which plain loop it can be held to."""

import torch
from torch import Tensor, nn

from optforge.batches.micro_batches import MicroBatch, samples_in
from optforge.runtime.randomness import random_state
from optforge.tracing.coupling import coupling_in_gradients
from optforge.verify.trials import Trials

_SAMPLED_ELEMENTS = 4096  # of each parameter


def is_random(trials: Trials, model: nn.Module) -> bool:
    """Whether the model draws random numbers even with its dropout off."""
    before = random_state(trials.world.device)
    first = trials.micro_batches(model, trials.batches[0], None, 1)
    once = _gradient(trials, model, first)
    after = random_state(trials.world.device)
    if all(torch.equal(state, after[name]) for name, state in before.items() if isinstance(state, Tensor)):
        return False
    again = _gradient(trials, model, first)  # some models draw a number that they then do not use
    return not torch.allclose(once, again, rtol=1e-4, atol=1e-6 * float(once.abs().max()))


def couples_samples(trials: Trials, model: nn.Module) -> bool:
    if samples_in(*trials.batches[0]) < 2:
        return False
    whole, halves = (trials.micro_batches(model, trials.batches[0], None, parts) for parts in (1, 2))
    of_whole = _gradient(trials, model, whole)
    try:
        of_halves, weighted = [_gradient(trials, model, [half]) for half in halves], _gradient(trials, model, halves)
    except ValueError:  # BatchNorm refuses a single sample
        return True
    return coupling_in_gradients(of_whole, of_halves, weighted)


def _gradient(trials: Trials, model: nn.Module, micro_batches: list[MicroBatch]) -> Tensor:
    model.zero_grad()
    trials.plain_backward(model, micro_batches, trials.loss_fn())
    parts = []
    for weight in model.parameters():
        if weight.requires_grad:
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            parts.append(gradient.flatten()[:: weight.numel() // _SAMPLED_ELEMENTS + 1].real.cpu().double())
    return torch.cat(parts)
