"""What every technique owes, run over all their options."""

import itertools
import re
from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
import torch
import yaml

import optforge
from optforge.estimate.estimator import Estimator
from optforge.recipe.loading import group_options
from optforge.recipe.options.option import Fact, Machine, PlanScope
from optforge.recipe.recipe import GROUPS, as_traced, check_hardware, options_of, tolerance_of
from optforge.techniques.order import TECHNIQUES
from optforge.techniques.technique import Transformed
from tests.estimate.test_estimate import SMALL_GPT
from tests.helpers import recipe_of, sgd, small_gpt, token_batches, token_loss

CPU, VOLTA, HOPPER = Machine(False), Machine(True, (7, 0)), Machine(True, (9, 0))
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


def recipe_from(overrides):
    """Does what load_recipe does for these simple overrides, without Hydra, which is slow. An unknown one raises."""
    options = options_of(optforge.Recipe())
    settings = {}
    for override in overrides:
        key, _, value = override.partition("=")
        group, _, field = key.partition(".")
        if group not in GROUPS:
            settings[key] = yaml.safe_load(value)
        elif field:
            options[group] = replace(options[group], **{field: yaml.safe_load(value)})
        else:
            assert value in NAMES[group], f"{override} is no option"
            options[group] = KINDS[group](value)
    return optforge.Recipe(**options, **settings)


def refusal_of(overrides, machine):
    """The first refusal that a user with these overrides would get on this machine."""
    try:
        check_hardware(recipe_from(overrides), machine)
    except optforge.RecipeError as error:
        return str(error)
    return None


def fixes_in(refusal):
    """The alternatives that the last sentence offers, each as its overrides.

    "Use a=1 with b=2, or c=3 or 4." gives [a=1, b=2], [c=3] and [c=4].
    """
    advice = re.search(r"\b(?:[Uu]se|Add) (.*)", refusal.rpartition(". ")[2])
    fixes = []
    for alternative in re.split(r",? or |, ", advice[1].removesuffix(".")) if advice else []:
        if overrides := re.findall(r"[\w.]+=[\w-]+", alternative):
            fixes.append(overrides)
        elif fixes and " " not in alternative:
            fixes.append([f"{fixes[-1][0].partition('=')[0]}={alternative}"])
    return fixes


def assert_it_names_a_fix(refusal, overrides, machine):
    """Each fix that it names is a valid override, and takes this refusal away."""
    fixes = fixes_in(refusal)
    assert fixes, f"It names no override: {refusal}"
    for fix in fixes:
        fixed = {each.partition("=")[0]: each for each in (*overrides, *fix)}
        assert refusal_of(fixed.values(), machine) != refusal, f"{fix} does not help: {refusal}"


@pytest.mark.parametrize("machine", [CPU, VOLTA, HOPPER], ids=["cpu", "volta", "hopper"])
def test_every_refusal_of_two_options_names_a_fix_that_works(machine):
    options = [f"{group}={name}" for group in GROUPS for name in NAMES[group]]
    checked = set()
    for overrides in itertools.combinations(options, 2):
        refusal = refusal_of(overrides, machine)
        if refusal is not None:
            assert_it_names_a_fix(refusal, overrides, machine)
            checked.add(refusal)
    assert len(checked) > 20


@pytest.mark.parametrize(
    ("advice", "failure"),
    [
        ("Please use another GPU.", "names no override"),
        ("Use fusion=none.", "does not help"),
        ("Use cuda_graphs=none or step.", "does not help"),
    ],
)
def test_a_refusal_without_a_fix_fails_that_test(monkeypatch, advice, failure):
    refusal = f"cuda_graphs=step needs a GPU. {advice}"
    monkeypatch.setattr(KINDS["cuda_graphs"], "refusals_on", lambda own, *_: [refusal] if own.is_on else [])
    with pytest.raises(AssertionError, match=failure):
        assert_it_names_a_fix(refusal, ["cuda_graphs=step"], CPU)


@every_option
def test_its_refusals_name_it_and_it_is_estimated(group, name):
    recipe = recipe_of(f"{group}={name}", *(["precision=bf16"] if group == "attention" else []))
    recipe = recipe_of("precision=fp8", "precision.min_width=16") if name == "fp8" else recipe
    for machine in (CPU, VOLTA):
        for refusal in getattr(recipe, group).refusals_on(recipe, machine):
            assert f"{group}={name}" in refusal and fixes_in(refusal)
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
