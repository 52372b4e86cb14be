"""A GAN: two runs, and one checkpoint for both. `torchrun --nproc-per-node 2 gan.py sharding=full`"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

import optforge


def build():
    torch.manual_seed(0)
    models = [
        nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)), nn.Linear(8, n)) for n in (8, 1)
    ]
    data = [(torch.randn(8, 8) + 2, torch.randn(8, 8)) for _ in range(4)]  # real samples, and noise
    return models, [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5) for model in models], data


def train(recipe, folder):
    (generator, critic), optimizers, data = build()
    g = optforge.apply_recipe(generator, optimizers[0], recipe)
    d = optforge.apply_recipe(critic, optimizers[1], recipe)
    with g, d:
        for batch in data:
            reals, noise = (each.tensor_split(d.data_ranks)[d.data_rank] for each in batch)
            for z, real in d.microbatches(noise, reals):
                with torch.no_grad():
                    fake = g(z)
                d.backward((F.softplus(-d(real)) + F.softplus(d(fake))).mean())
            d.update()
            for z, _ in g.microbatches(noise):
                g.backward(F.softplus(-d(g(z))).mean())  # this leaves no gradient in the critic
            g.update()
        optforge.save_runs({"generator": g, "critic": d}, folder)
        return g.state_dict(), d.state_dict()


if __name__ == "__main__":
    train(optforge.load_recipe(*sys.argv[1:]), "gan")
