"""Losses as people write them, on sequences with padding. Each gets the logits and a dict of targets."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import Training
from tests.training.test_any_model import Block

VOCAB, LENGTH = 9, 12
FULL, RAGGED = [LENGTH] * 7, [12, 11, 1, 2, 7, 3, 1]
WITH_EMPTY_PARTS = [[0, 0, 5, 2, 0, 0, 9], [3, 12, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 7, 0]]
# The checks are over before the first padding comes.
PADDED_LATE = [FULL, FULL, FULL, RAGGED, RAGGED[::-1]]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 6), nn.Linear(6, VOCAB)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def sequences(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    real = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    tokens, ids = torch.randint(1, VOCAB, (2, len(lengths), LENGTH), generator=generator)
    values = torch.rand(len(lengths), LENGTH, VOCAB, generator=generator)
    weights = torch.rand(len(lengths), LENGTH, generator=generator) * real
    target = {"ids": ids * real, "labels": ids.where(real, -100), "mask": real.float(), "values": values}
    return tokens, target | {"weights": weights, "real": real}


def ce(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def each(logits, t):
    return F.cross_entropy(logits.transpose(1, 2), t["ids"], reduction="none")


def masked(logits, t):
    return (each(logits, t) * t["mask"]).sum()


def odd(t):
    return t["labels"].where(t["ids"] % 2 == 1, -100)


def shifted(logits, t):
    mask = t["mask"][:, 1:]
    return (
        F.cross_entropy(logits[:, :-1].transpose(1, 2), t["ids"][:, 1:], reduction="none") * mask
    ).sum() / mask.sum()


def focal(logits, t):
    losses = each(logits, t)
    return ((1 - (-losses).exp()) ** 2 * losses)[t["real"]].mean()


def distilled(logits, t):
    return ce(logits, t["labels"]) + 0.5 * F.kl_div(
        logits.log_softmax(-1), t["values"].softmax(-1), reduction="batchmean"
    )


def vae(logits, t):
    mean, log_variance = logits[..., :4], logits[..., 4:8] / 4
    divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
    return (F.binary_cross_entropy(logits.sigmoid(), t["values"], reduction="sum") + divergence) / 100


def mean_and_sum(logits, t):
    loss = F.mse_loss(logits, t["values"])
    loss += 0.001 * logits.abs().sum()
    return loss + 3


def looped(logits, t):
    total = 0
    for row, labels in zip(logits, t["labels"], strict=True):
        total += F.cross_entropy(row, labels)
    return total / len(logits)


def stacked(logits, t):
    return torch.stack([F.cross_entropy(logits[n], t["labels"][n]) for n in range(len(logits))]).mean()


def guarded(nothing):
    return lambda logits, t: each(logits, t)[t["real"]].mean() if t["real"].any() else nothing(logits)


def second_term_if_any(logits, t):
    loss, chosen = ce(logits, t["labels"]), t["ids"] == 3
    return loss + logits[chosen].square().mean() if chosen.any() else loss


class Hidden(torch.autograd.Function):
    """A fused kernel, whose graph shows no count."""

    @staticmethod
    def forward(ctx, logits, values, mask):
        errors = (logits - values) * mask[..., None]
        ctx.gradient = 2 * errors / mask.sum()
        return errors.square().sum() / mask.sum()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.gradient, None, None


CLASS_WEIGHTS = torch.linspace(0.2, 3, VOCAB)

MASKED_MEANS = {
    "mask": lambda o, t: masked(o, t) / t["mask"].sum(),
    "mask from ids": lambda o, t: (each(o, t) * (t["ids"] != 0)).sum() / (t["ids"] != 0).sum(),
    "summed over real tokens": lambda o, t: ce(o, t["ids"], ignore_index=0, reduction="sum") / (t["ids"] != 0).sum(),
    "shifted": shifted,
    "squared error": lambda o, t: ((o - t["values"]).square() * t["mask"][..., None]).sum() / t["mask"].sum() / VOCAB,
    "clamped": lambda o, t: masked(o, t) / t["mask"].sum().clamp(min=1),
    "clamped labels": lambda o, t: ce(o, t["labels"], reduction="sum") / t["real"].sum().clamp(min=1),
    "epsilon": lambda o, t: masked(o, t) / (t["mask"].sum() + 1e-8),
    "weights": lambda o, t: (each(o, t) * t["weights"]).sum() / t["weights"].sum(),
    "divided first": lambda o, t: (each(o, t) * t["mask"] / t["mask"].sum()).sum(),
    "ratio of means": lambda o, t: (each(o, t) * t["mask"]).mean() / t["mask"].mean(),
    "reciprocal": lambda o, t: masked(o, t) * (1 / t["mask"].sum()),
    "where": lambda o, t: torch.where(t["real"], each(o, t), 0).sum() / t["real"].sum().clamp(min=1),
    "nanmean": lambda o, t: each(o, t).masked_fill(~t["real"], torch.nan).nanmean(),
    "smoothed": lambda o, t: ce(o, t["ids"], ignore_index=0, label_smoothing=0.1, weight=CLASS_WEIGHTS),
    "one mask twice": lambda o, t: ce(o, t["ids"], ignore_index=0) + 0.3 * ce(o.flip(-1), t["ids"], ignore_index=0),
    "seven terms": lambda o, t: sum(ce(o * (1 + n / 4), t["labels"]) for n in range(7)) / 7,
}
OTHER_MEANS = {
    "summed over the batch size": lambda o, t: ce(o, t["labels"], reduction="sum") / len(o) / 4,
    "all positions": lambda o, t: ce(o, t["labels"], reduction="none").mean(),
    "mean of sums": lambda o, t: (each(o, t) * t["mask"]).sum(1).mean() / 4,
    "sum of means": lambda o, t: (o - t["values"]).square().mean(0).sum() / 50,
}
SUMS = {
    "mse sum": lambda o, t: F.mse_loss(o, t["values"], reduction="sum") / 100,
    "bce sum": lambda o, t: F.binary_cross_entropy_with_logits(o / 8, t["values"], reduction="sum"),
    "squares": lambda o, t: ((o / 16 - t["values"]) ** 2).sum(),
    "scaled sum": lambda o, t: 0.05 * ce(o, t["labels"], reduction="sum"),
    "smoothed sum": lambda o, t: ce(o / 8, t["labels"], reduction="sum", label_smoothing=0.1),
    "vae": vae,
}
SEVERAL_COUNTS = {
    "different masks": lambda o, t: ce(o, t["labels"]) + ce(o.flip(-1), odd(t)),
    "distilled": distilled,
    "z-loss": lambda o, t: ce(o, t["labels"]) + 0.05 * o.logsumexp(-1).square().mean(),
    "mean and sum": mean_and_sum,
    "halved": lambda o, t: (masked(o, t) / t["mask"].sum() - o.tanh().mean()) / 2,
}
# No part may be without labels, since the whole batch's loss is then NaN too.
PER_SEQUENCE = {
    "mean of means": lambda o, t: ((each(o, t) * t["mask"]).sum(1) / t["mask"].sum(1)).mean(),
    "looped": looped,
    "stacked": stacked,
}
# These read a value on the host, so they cannot be captured.
READING = {
    "indexed": lambda o, t: each(o, t)[t["real"]].mean(),
    "focal": focal,
    "item": lambda o, t: masked(o, t) / max(t["mask"].sum().item(), 1),
    "or zero times": guarded(lambda logits: logits.sum() * 0),
    "or a zero": guarded(lambda logits: logits.new_zeros(())),
    "or a leaf": guarded(lambda _: torch.tensor(0.0, requires_grad=True)),
    "indexed and whole": lambda o, t: F.l1_loss(o[t["real"]], t["values"][t["real"]]) + o.square().mean(),
    "second term if any": second_term_if_any,
}
HIDDEN_COUNTS = {
    "normalised mask": lambda o, t: (each(o, t) * (t["mask"] / t["mask"].mean())).mean(),
    "normalised weights": lambda o, t: (each(o, t) * (t["weights"] / t["weights"].sum())).sum(),
    "fused kernel": lambda o, t: Hidden.apply(o, t["values"], t["mask"]) / VOCAB,
}
LOSSES = MASKED_MEANS | OTHER_MEANS | SUMS | SEVERAL_COUNTS | PER_SEQUENCE | READING | HIDDEN_COUNTS

COUPLED = {
    "root": lambda o, t: ((o - t["values"]).square() * t["mask"][..., None]).mean().sqrt(),
    "contrastive": lambda o, t: F.cross_entropy(o.mean(1) @ t["values"].mean(1).T, torch.arange(len(o))),
    "dice": lambda o, t: 1 - (o.sigmoid() * t["mask"][..., None]).sum() / (o.sigmoid().sum() + t["mask"].sum()),
}


def tagging(loss, lengths=(RAGGED,), **changes):
    return Training(
        **{
            "model": Tagger,
            "batches": lambda: [sequences(each, seed) for seed, each in enumerate(lengths)],
            "loss_fn": (LOSSES | COUPLED).get(loss, loss),
            "optimizer": lambda weights: torch.optim.SGD(weights, 0.02),
            **changes,
        }
    )
