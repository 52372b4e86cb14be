"""torch's Muon for the matrices and AdamW for the rest. `torchrun --nproc-per-node 2 muon.py sharding=full`"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

import optforge


def build():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)), nn.Linear(8, 2))
    matrices = [block[0].weight for block in model[:2]]
    rest = [weight for weight in model.parameters() if weight not in set(matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4) for optimizer in optimizers]
    return model, optimizers, schedulers, [(x, (x[:, 0] > 0).long()) for x in torch.randn(4, 16, 8)]


def train(recipe):
    model, optimizers, schedulers, data = build()
    with optforge.apply_recipe(model, optimizers, recipe, loss_fn=F.cross_entropy, scheduler=schedulers) as run:
        for batch in data:
            run.step(*(each.tensor_split(run.data_ranks)[run.data_rank] for each in batch))
        return run.state_dict()


if __name__ == "__main__":
    train(optforge.load_recipe(*sys.argv[1:]))
