"""What every technique owes, run over all their options."""

from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
import torch

import optforge
from optforge.estimate.estimator import Estimator
from optforge.recipe.loading import group_options
from optforge.recipe.options.option import Fact, Machine, PlanScope
from optforge.recipe.recipe import GROUPS, as_traced, check_hardware, options_of, tolerance_of
from optforge.techniques.order import TECHNIQUES
from optforge.techniques.technique import Transformed
from tests.estimate.test_estimate import SMALL_GPT
from tests.helpers import recipe_of, sgd, small_gpt, token_batches, token_loss

CPU, HOPPER = Machine(False), Machine(True, (9, 0))
KINDS = {group: type(option) for group, option in options_of(optforge.Recipe()).items()}
NAMES = {group: get_args(get_type_hints(kind)["name"]) for group, kind in KINDS.items()}
every_option = pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group in GROUPS if group != "sharding" for name in NAMES[group]]
)


def partly_frozen():
    model = small_gpt(width=16)
    model.h[1].mlp.requires_grad_(False)
    return model


def test_every_group_is_a_technique_or_the_sharding():
    assert sorted({*(each.group for each in TECHNIQUES), "sharding"}) == sorted(GROUPS)


@pytest.mark.parametrize("group", GROUPS)
def test_facts_yaml_files_and_plan_options_name_the_same_options(group):
    assert set(group_options(group)) == set(NAMES[group])
    assert all(set(fact.names) < set(NAMES[group]) for fact in vars(KINDS[group]).values() if isinstance(fact, Fact))
    offered = KINDS[group].plan_options(PlanScope(HOPPER, 8))
    assert {option.name for option in offered} <= set(NAMES[group])
    assert not offered or offered[0] == KINDS[group]()


@every_option
def test_it_is_refused_with_a_fix_or_estimated(group, name):
    recipe = recipe_of(f"{group}={name}", *(["precision=bf16"] if group == "attention" else []))
    recipe = recipe_of("precision=fp8", "precision.min_width=16") if name == "fp8" else recipe
    for machine in (CPU, Machine(True, (7, 0))):
        for refusal in getattr(recipe, group).refusals_on(recipe, machine):
            assert f"{group}={name}" in refusal and "se " in refusal.rpartition(". ")[2]
    check_hardware(recipe, HOPPER)
    check_hardware(as_traced(recipe, HOPPER), CPU)
    found = Estimator(
        replace(SMALL_GPT, make_model=partly_frozen, optimizer=sgd).without_traces(), "h100", "learned"
    ).estimate(recipe, recipe.pipeline.depth)
    assert found.step_time_ms > 0 and not any("No cost" in note for note in found.notes)


@every_option
def test_it_keeps_the_keys_and_can_be_taken_back(group, name):
    model = partly_frozen()
    before = list(model.state_dict()), [set(vars(module)) for module in model.modules()]
    target = Transformed(model, sgd(model.parameters()), recipe_of(f"{group}={name}"), torch.device("cpu"), [*model.h])
    with target.patches:
        for technique in TECHNIQUES:
            technique.apply(target)
        assert list(model.state_dict()) == before[0]
    assert [set(vars(module)) for module in model.modules()] == before[1]


@pytest.mark.parametrize(
    ("group", "name"),
    [
        pytest.param(group, name, marks=[pytest.mark.thorough] if group in ("compile_mode", "pipeline") else [])
        for group, name in every_option.args[1]
        if not list(KINDS[group](name).refusals_on(optforge.Recipe(), CPU))
    ],
)
def test_it_trains_within_its_own_tolerance(group, name):
    recipe = recipe_of(f"{group}={name}")
    verdict = optforge.verify(partly_frozen, lambda: token_batches()[0], recipe, optimizer=sgd, loss_fn=token_loss)
    steps = [check for check in verdict.worst("loss", 9) if check.name.startswith("step")]
    assert verdict.ok and steps[0].error <= tolerance_of(recipe).loss
