"""Runs only the chosen experts of a mixture that, as Llama 4's does, runs every expert on every token.

Such a mixture multiplies each expert's *input* by the token's score, which is zero for the experts that it did not
choose. An expert has no bias, so it gives zero for those rows. Leaving them out changes nothing, and saves all but
1/16 of the experts' work in Llama 4 Scout, and all but 1/128 in Maverick.

A parity check shows that a mixture works this way. It runs the mixture's own code and `_sparse_forward` on a few random
tokens, with stand-ins in the place of its three parts.
"""

from typing import Any

import torch
from torch import Tensor, nn

from optforge.kernels import private
from optforge.techniques.patches import Patches
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

_PARTS = {"router", "experts", "shared_expert"}


def route_sparsely(mixture: Any, patches: Patches) -> bool:
    """Patches a mixture whose experts are grouped, if it passes the parity check. Returns whether it did."""
    has_parts = dict(mixture.named_children()).keys() == _PARTS
    has_sizes = all(hasattr(mixture, name) for name in ("top_k", "num_experts", "hidden_dim"))
    if not has_parts or not has_sizes or "forward" in vars(mixture):
        return False
    with private.outside_the_step():
        if not _passes_parity_check(mixture):
            return False

    def forward(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return _sparse_forward(module, hidden_states)

    patches.set_forward(mixture, forward)
    return True


def _sparse_forward(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = mixture.router(tokens)
    chosen_scores, choices = scores.topk(mixture.top_k, dim=1)
    # The scores differ between a token's experts, so each pair of a token and an expert is a token of its own.
    scaled = (tokens[:, None] * chosen_scores[..., None]).flatten(0, 1)
    routed = mixture.experts(scaled, choices.reshape(-1, 1), scaled.new_ones(len(scaled), 1))
    shared = mixture.shared_expert(tokens)
    return shared + routed.unflatten(0, (-1, mixture.top_k)).sum(1).to(shared.dtype), logits


class _RouterStandIn(nn.Module):
    def __init__(self, count: int, top_k: int) -> None:
        super().__init__()
        self.count = count
        self.top_k = top_k

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = random_values(len(tokens), self.count) + tokens[:, :1]
        chosen_logits, choices = logits.topk(self.top_k, dim=1)
        return torch.zeros_like(logits).scatter(1, choices, chosen_logits.sigmoid()), logits


class _ExpertsStandIn(nn.Module):
    """Expert n squares its input and multiplies it by n + 1. It takes both forms of a call, as grouped experts do."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, rows: Tensor, choices: Tensor | None = None, _weights: Tensor | None = None) -> Tensor:
        if choices is None:
            choices = torch.arange(self.count, device="cpu").repeat_interleave(len(rows) // self.count)[:, None]
        return rows.square() * (choices + 1)


def _passes_parity_check(mixture: Any) -> bool:
    parts = {
        "router": _RouterStandIn(mixture.num_experts, mixture.top_k),
        "experts": _ExpertsStandIn(mixture.num_experts),
        "shared_expert": nn.Tanh(),
    }
    copy = private.copy_with(mixture, parts)
    tokens = random_values(2, 3, mixture.hidden_dim)
    own = outcome_of(copy.forward, tokens)
    if not isinstance(own, tuple) or len(own) != 2:
        return False
    sparse = _sparse_forward(copy, tokens)
    return all(agrees_elementwise(found, expected) for found, expected in zip(own, sparse, strict=True))
