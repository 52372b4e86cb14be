"""Recipes compose the same way from every route, and bad ones are named."""

import dataclasses
import subprocess
import sys
import typing

import pytest

import optforge
from optforge import Recipe, RecipeError, load_recipe
from optforge.recipe.loading import group_options
from optforge.recipe.options.option import Machine
from optforge.recipe.recipe import GROUPS, check_hardware
from tests.helpers import command


@pytest.mark.parametrize("group", GROUPS)
def test_every_option_has_a_file_that_agrees_with_the_dataclass(group):
    options = typing.get_args(typing.get_type_hints(type(getattr(Recipe(), group)))["name"])
    assert group_options(group) == sorted(options)
    for option in options:
        assert load_recipe(f"{group}={option}") == Recipe.from_config({group: option})


def test_a_recipe_is_typed_frozen_and_hashable():
    recipe = load_recipe(
        "precision=bf16", "checkpointing=full", "checkpointing.modules=[Mlp]", "clip_norm=1", "micro_batch=2"
    )
    assert (recipe.precision.name, recipe.checkpointing.modules, recipe.clip_norm, recipe.micro_batch) == (
        "bf16",
        ("Mlp",),
        1.0,
        2,
    )
    assert len({recipe, load_recipe(), Recipe()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.micro_batch = 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision=bf61", "Did you mean 'bf16'"),
        ("presicion=bf16", "Did you mean 'precision'"),
        ("sharding.shardsize=2", "Did you mean 'sharding.shard_size'"),
        ("model=gpt2", "Unknown key 'model'"),
        ("micro_batch=two", "whole number of 1 or more"),
        ("micro_batch=0", "whole number of 1 or more"),
        ("micro_batch=true", "whole number"),
        ("clip_norm=-1", "above 0"),
        ("clip_norm=nan", "above 0"),
        ("compile_mode.scope=blocks", "Did you mean 'block'"),
        ("precision=fp32,bf16", "-m"),
        ("precision", "key=value"),
        ("sharding=full sharding.shard_size=2", "sharding=hybrid"),
        ("sharding=zero3 precision=fp16_true", "precision=fp16"),
        ("cuda_graphs=step sharding=full", "sharding=none"),
        ("cuda_graphs=step compile_mode=reduce-overhead", "compile_mode=default"),
        ("checkpointing.modules=[Mlp]", "checkpointing=full"),
        *[(f"cuda_graphs={word}", "none, step") for word in ("true", "false", "on", "off")],
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(*overrides.split())


def test_a_yaml_boolean_is_named():
    with pytest.raises(RecipeError, match="compile_mode is not an on/off switch"):
        Recipe.from_config({"compile_mode": False})


def test_a_gpu_without_bf16_is_refused():
    with pytest.raises(RecipeError, match="precision=fp16"):
        check_hardware(load_recipe("precision=bf16"), Machine(True, (7, 5)))
    check_hardware(load_recipe("precision=bf16"), Machine(True, (8, 0)))


APP = """
import hydra, optforge

@hydra.main(config_path="conf", config_name="app", version_base="1.3")
def main(cfg):
    recipe = optforge.Recipe.from_config(cfg.get("train", cfg))
    assert optforge.load_recipe("precision=fp16").precision.name == "fp16"
    print(recipe.precision.name, recipe.micro_batch, cfg.model.depth, hydra.compose("app").model.depth)

main()
"""


@pytest.mark.parametrize(
    ("include", "overrides"),
    [
        ("recipe", ["precision=bf16", "micro_batch=2"]),
        ("recipe@train", ["precision@train.precision=bf16", "train.micro_batch=2"]),
    ],
)
def test_a_users_hydra_app_keeps_its_own_groups(tmp_path, include, overrides):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/gpt2.yaml").write_text("depth: 7\n")
    (tmp_path / "conf/app.yaml").write_text(
        f"defaults:\n  - {include}\n  - model: gpt2\n  - _self_\nhydra:\n  searchpath: [pkg://optforge.conf]\n"
    )
    (tmp_path / "app.py").write_text(APP)
    assert command(tmp_path, *overrides, program=(sys.executable, "app.py")).output == "bf16 2 7 7\n"


def test_importing_and_loading_import_no_heavy_library(tmp_path):
    heavy = {"torch", "deepspeed", "wandb", "transformers", "peft", "accelerate", "torchao", "liger_kernel"}
    code = f"import sys, optforge; optforge.load_recipe(); print({heavy} & set(sys.modules))"
    assert command(tmp_path, program=(sys.executable, "-c", code)).output == "set()\n"


def test_every_public_name_resolves():
    assert all(callable(getattr(optforge, name)) for name in optforge.__all__)


def test_the_result_types_are_exported():
    for function in (optforge.Run.step, optforge.Run.evaluate, optforge.estimate, optforge.plan, optforge.verify):
        result = typing.get_type_hints(function)["return"]
        assert getattr(optforge, result.__name__) is result
    with optforge.track_memory("cpu") as reading:
        assert type(reading) is optforge.MemoryReading


def test_a_type_checker_knows_every_public_name_and_refuses_a_misspelt_one(tmp_path):
    lines = ["import optforge", "optforge.aply_recipe", *(f"optforge.{name}" for name in optforge.__all__)]
    (tmp_path / "user.py").write_text("\n".join(lines))
    # Only the package's own file is read. Following its imports into torch would take a minute.
    mypy = (sys.executable, "-m", "mypy", "--follow-imports=skip", "--no-site-packages", "--no-error-summary")
    checked = subprocess.run([*mypy, "user.py", optforge.__file__], cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in checked.stdout.splitlines() if line.startswith("user.py")]
    assert len(errors) == 1, checked.stdout + checked.stderr
    assert 'Module has no attribute "aply_recipe"' in errors[0]
