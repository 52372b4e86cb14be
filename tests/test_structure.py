"""What holds for the source as a whole, and for what earlier releases stored."""

import ast
import importlib
import pickle
from typing import get_args, get_type_hints

import cloudpickle
import pytest

import optforge
from optforge.recipe.recipe import options_of
from tests.helpers import ROOT, recipe_of

SOURCE = sorted((ROOT / "optforge").rglob("*.py"))
OPTIONS = options_of(optforge.Recipe())


def is_name_of_an_option(node):
    owner = getattr(node, "value", None)
    return getattr(node, "attr", None) == "name" and getattr(owner, "attr", getattr(owner, "id", None)) in OPTIONS


def readings_of_names(text):
    """The lines on which an option's name is compared, sliced or searched."""
    found = []
    for node in ast.walk(ast.parse(text)):
        read = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        read += [node.value] if isinstance(node, ast.Attribute | ast.Subscript) else []
        found += [node.lineno for each in read if is_name_of_an_option(each)]
    return found


def test_only_recipe_reads_meaning_out_of_names():
    assert readings_of_names("r.sharding.name == 'ddp'\nprecision.name[:4]\nr.pipeline.name.endswith('b')") == [1, 2, 3]
    outside = [file for file in SOURCE if "recipe" not in file.relative_to(ROOT).parts]
    assert {file.name: lines for file in outside if (lines := readings_of_names(file.read_text()))} == {}


def test_tasks_holds_one_file_for_each_task():
    from optforge.recipe.job import Job

    files = {file.stem for file in (ROOT / "optforge/tasks").glob("*.py")} - {"__init__"}
    assert files == set(get_args(get_type_hints(Job)["task"]))


@pytest.mark.parametrize("name", ["estimate", "plan", "verify"])
def test_a_function_is_not_hidden_by_the_folder_of_its_name(name):
    importlib.import_module(f"optforge.{name}")
    assert getattr(optforge, name).__name__ == name and callable(getattr(optforge, name))


def test_a_users_function_that_names_the_package_reaches_the_ranks():
    function = eval("lambda: optforge.__version__", {"optforge": optforge})
    assert pickle.loads(cloudpickle.dumps(function))() == optforge.__version__


def test_a_recipe_that_the_first_release_pickled():
    stored = pickle.loads((ROOT / "tests/fixtures/recipe.pickle").read_bytes())
    assert stored == recipe_of("precision=bf16", "sharding=full", "pipeline=1f1b") and stored.gathers_in_half
