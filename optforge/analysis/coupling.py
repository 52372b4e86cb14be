"""Finds out whether a model's gradient depends on how its batch is split."""

import torch
from torch import Tensor, nn

from optforge.analysis.trial import Trials
from optforge.training.pieces import Piece, samples_in

_SAMPLED_ELEMENTS = 4096  # of each parameter
_ROUNDING = 1e-3


def is_random(trials: Trials, model: nn.Module) -> bool:
    """Whether the model draws random numbers even with its dropout off."""
    device = trials.world.device

    def states() -> list[object]:
        on_gpu = [torch.cuda.get_rng_state(device).tolist()] if device.type == "cuda" else []
        return [torch.get_rng_state().tolist(), *on_gpu]

    before = states()
    first = trials.pieces(model, trials.batches[0], None, 1)
    once = _gradient(trials, model, first)
    if states() == before:
        return False
    again = _gradient(trials, model, first)  # some models draw a number that they then do not use
    return not torch.allclose(once, again, rtol=1e-4, atol=1e-6 * float(once.abs().max()))


def couples_samples(trials: Trials, model: nn.Module) -> bool:
    """With independent samples, the whole batch's gradient is some weighted sum of its halves' gradients.

    The weights are fitted, so that a wrong count, which is a fault, is not mistaken for coupling.
    """
    batch = trials.batches[0]
    if samples_in(*batch) < 2:
        return False
    whole = _gradient(trials, model, trials.pieces(model, batch, None, 1))
    try:
        halves = torch.stack([_gradient(trials, model, [half]) for half in trials.pieces(model, batch, None, 2)], 1)
        weighted = _gradient(trials, model, trials.pieces(model, batch, None, 2))
    except ValueError:  # BatchNorm refuses a single sample
        return True
    if (weighted - whole).norm() <= _ROUNDING * whole.norm():  # terms with counts of their own fit no one weight
        return False
    halves = halves.nan_to_num(0.0, 0.0, 0.0)
    if not whole.isfinite().all():
        return False
    fitted = halves @ torch.linalg.lstsq(halves, whole[:, None], driver="gelsd").solution[:, 0]
    return bool((fitted - whole).norm() > _ROUNDING * whole.norm())


def _gradient(trials: Trials, model: nn.Module, pieces: list[Piece]) -> Tensor:
    model.zero_grad()
    trials.plain_backward(model, pieces, trials.loss_fn())
    parts = []
    for weight in model.parameters():
        if weight.requires_grad:
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            parts.append(gradient.flatten()[:: weight.numel() // _SAMPLED_ELEMENTS + 1].real.cpu().double())
    return torch.cat(parts)
