"""Gradient compression sends fewer bytes, and still trains."""

import sys

import psutil
import pytest
import torch

import optforge
from tests.helpers import OnRanks, Training, adamw, share, shared_folder, small_gpt, token_batches

two = OnRanks(2)


def bytes_of_a_step(*overrides):
    with Training(model=lambda: small_gpt(width=128, layers=2)).start(*overrides) as run:
        batch = share(token_batches(1)[0])
        for _ in range(11 if "powersgd" in overrides[-1] else 2):
            run.step(*batch)
        before = psutil.Process().io_counters().write_chars
        run.step(*batch)
        return psutil.Process().io_counters().write_chars - before


@two.case([("ddp", "bf16", 0.52), ("ddp", "powersgd", 0.1), ("full", "bf16", 0.9)] if sys.platform == "linux" else [])
def fewer_bytes_are_sent(case):
    sharding, compression, most = case
    plain = bytes_of_a_step(f"sharding={sharding}")
    assert 0 < bytes_of_a_step(f"sharding={sharding}", f"sharding.compression={compression}") < most * plain


@two.case(["ddp", "full"])
def bf16_only_rounds(sharding):
    training = Training()
    outcome = training.under(f"sharding={sharding}", "sharding.compression=bf16", "micro_batch=3")
    assert 1e-5 < outcome.update_error(training.plain(), training.start_weights()) < 0.01


class Odd(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt, self.scale, self.idle = (
            small_gpt(width=64),
            torch.nn.Parameter(torch.ones(())),
            torch.nn.Linear(64, 64),
        )

    def forward(self, ids):
        return self.gpt(ids) * self.scale


@two.case()
def powersgd_trains_and_resumes_exactly():
    training = Training(model=Odd, optimizer=adamw, batches=lambda: token_batches(1) * 16)
    recipe = ("sharding=ddp", "sharding.compression=powersgd", "micro_batch=2")
    outcome, plain = training.under(*recipe), training.plain()
    assert outcome.losses[:11] == pytest.approx(plain.losses[:11], rel=1e-3)
    assert outcome.losses[-1] != pytest.approx(plain.losses[-1], rel=1e-3) and outcome.losses[-1] < outcome.losses[10]
    with shared_folder() as folder:
        for batches in (training.batches()[:13], training.batches()[13:]):
            with training.start(*recipe) as run:
                if len(batches) == 3:
                    run.load(folder)
                for batch in batches:
                    run.step(*share(batch))
                run.save(folder)
                weights = run.state_dict()
    torch.testing.assert_close(weights, outcome.weights, atol=0, rtol=0)


test_on_two_ranks = two.as_test()


@pytest.mark.parametrize(
    "overrides",
    ["none bf16 fp32", "zero2 bf16 fp32", "full powersgd fp32", "ddp powersgd fp16", "ddp bf16 bf16_true"],
)
def test_refused_where_there_is_no_hook(overrides):
    keys = ("sharding", "sharding.compression", "precision")
    with pytest.raises(optforge.RecipeError, match=r"compression|PowerSGD"):
        optforge.load_recipe(*map("=".join, zip(keys, overrides.split(), strict=True)))
