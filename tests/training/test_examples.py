"""The programs of docs/examples give the weights of their plain loops."""

import copy
import sys

import pytest
import torch
from torch.nn import functional as F

from docs.examples import dpo, ema, gan, grpo, muon
from tests.helpers import ROOT, OnRanks, command, recipe_of, shared_folder

one = OnRanks(1, thorough_values=["ddp"])
two = OnRanks(2, thorough_values=["ddp", "zero3"])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain_gan():
    (g, d), optimizers, data = gan.build()
    for real, noise in data:
        descend(optimizers[1], (F.softplus(-d(real)) + F.softplus(d(g(noise).detach()))).mean())
        descend(optimizers[0], F.softplus(-d(g(noise))).mean())
    return g.state_dict(), d.state_dict()


def plain_dpo():
    policy, reference, optimizer, data = dpo.build()
    for pairs in data:
        descend(optimizer, dpo.dpo_loss(policy, reference, pairs))
    return policy.state_dict()


def plain_grpo():
    model, optimizer, prompts = grpo.build()
    assert len({grpo.sample(model, half)[0].shape for half in prompts.chunk(2)}) == 2
    descend(optimizer, grpo.policy_loss(model, *grpo.sample(model, prompts)))
    return model.state_dict()


def plain_ema():
    model, optimizer, scheduler, average, (*batches, held_out) = ema.build()
    epochs = []
    for _ in range(3):
        for inputs, target in batches:
            descend(optimizer, F.cross_entropy(model(inputs), target))
            average.update_parameters(model)
        scheduler.step()
        epochs.append((F.cross_entropy(model(held_out[0]), held_out[1]).item(), copy.deepcopy(model.state_dict())))
    return min(epochs)[1], average.module.state_dict()


def plain_muon():
    model, optimizers, schedulers, data = muon.build()
    for inputs, target in data:
        model.zero_grad()
        F.cross_entropy(model(inputs), target).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for each in (*optimizers, *schedulers):
            each.step()
    return model.state_dict()


def equals_its_plain_loop(name, sharding):
    recipe = recipe_of(f"sharding={sharding}", "micro_batch=3", *["clip_norm=0.1"] * (name == "muon"))
    with shared_folder() as folder:
        weights = globals()[name].train(recipe, *[folder / "both"] * (name == "gan"))
    torch.testing.assert_close(weights, globals()[f"plain_{name}"](), atol=1e-5, rtol=0)


NAMES = ["gan", "dpo", "grpo", "ema", "muon"]
one.case(NAMES, ["ddp", "full"])(equals_its_plain_loop)
two.case(NAMES, ["ddp", "full"])(equals_its_plain_loop)
two.case(NAMES[:4], ["grad_op", "offload", "zero1", "zero2", "zero3"], thorough=lambda _, s: s != "zero3")(
    equals_its_plain_loop
)
test_on_one_rank, test_on_two_ranks = one.as_test(), two.as_test()


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_each_runs_as_its_first_line_says(tmp_path, name):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    output = command(tmp_path, str(ROOT / f"docs/examples/{name}.py"), "sharding=full", program=torchrun).output
    assert "UserWarning" not in output
