"""The sharding policy, which the real back ends and the simulated ranks both follow."""

import pytest
import torch
from torch import nn

from optforge.parallel.policy import ROOT_UNIT, ShardingPolicy, blocks_that_can_be_units
from optforge.recipe.layout import Layout
from tests.helpers import recipe_of


def policy_of(overrides, ranks=4):
    recipe = recipe_of(*overrides.split())
    return ShardingPolicy.of(recipe, Layout.of(recipe, ranks))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("sharding=ddp", {"shards": 1, "replicas": 4, "reduces_once": True, "reduce_dtype": None}),
        ("sharding=full precision=bf16", {"gather_dtype": torch.bfloat16, "reduce_dtype": torch.float32}),
        ("sharding=full", {"shards": 4, "reshards_after_forward": True, "reduces_once": False}),
        ("sharding=hybrid", {"shards": 2, "replicas": 2, "reduces_once": True}),
        ("sharding=grad_op sharding.compression=bf16", {"reduce_dtype": torch.bfloat16, "reduces_once": False}),
        ("sharding=full context_parallel=2", {"shards": 4, "replicas": 1}),
        ("sharding=full pipeline=zero_bubble", {"shards": 2, "reshards_after_forward": False}),
        ("sharding=zero1", {"shards": 4, "gathers_weights": False, "reduces_once": True}),
    ],
)
def test_decisions(overrides, expected):
    policy = policy_of(overrides)
    assert {name: getattr(policy, name) for name in expected} == expected


def test_blocks_that_share_a_weight_belong_to_the_root():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    model[2].weight = model[1].weight
    assert list(blocks_that_can_be_units(model, model)) == ["0"]

    weights = [name for name, _ in model.named_parameters()]
    blocks = {"0": ["0.weight", "0.bias"]}
    assert policy_of("sharding=full").units(weights, blocks) == {ROOT_UNIT: ["1.weight", "1.bias", "2.bias"], **blocks}
    assert policy_of("sharding=full sharding.scope=model").units(weights, blocks) == {ROOT_UNIT: weights}
