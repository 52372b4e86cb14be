"""A classifier with an EMA, which keeps its best weights. `torchrun --nproc-per-node 2 ema.py sharding=full`"""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import optforge


def build():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))  # a copy, so it comes before apply_recipe
    data = [(x, (x[:, 0] > 0).long()) for x in torch.randn(4, 8, 8)]
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), average, data


def train(recipe):
    model, optimizer, scheduler, average, data = build()
    with optforge.apply_recipe(model, optimizer, recipe, loss_fn=F.cross_entropy) as run:
        *batches, held_out = ([each.tensor_split(run.data_ranks)[run.data_rank] for each in batch] for batch in data)
        least, best = torch.inf, {}
        for _ in range(3):
            for inputs, target in batches:
                run.step(inputs, target)
                with run.gathered() as whole:
                    average.to(run.device).update_parameters(whole)
            scheduler.step()  # once an epoch, so the run is not given it
            if (loss := run.evaluate([held_out]).loss) < least:
                least, best = loss, run.state_dict()
        run.load_state_dict(best)
        return run.state_dict(), average.module.state_dict()


if __name__ == "__main__":
    train(optforge.load_recipe(*sys.argv[1:]))
