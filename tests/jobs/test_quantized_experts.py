"""QLoRA on a published mixture, from the command line: it loads, resumes, exports and generates."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from optforge.jobs.stored_settings import settings_notes
from tests import families
from tests.families import MIXTURES
from tests.helpers import final_weights, good_job
from tests.tiny_pretrained import sums


def tuning(folder, family):
    base = families.publish(folder / "base", family, torch.bfloat16)
    data = sums(folder / "sums.jsonl")
    steps = "steps=2", "batch_size=2", "eval_batches=1", "schedule=constant", "optimizer.lr=0.01", "precision=fp32"
    return (
        "model=hf",
        f"model.name={base}",
        "data=text",
        f"data.path={data}",
        *steps,
        "model.lora=8",
        "quantization=nf4",
    )


def manifest_of(results):
    return json.loads((Path(results["checkpoints"]["last"]) / "checkpoint.json").read_text())


@pytest.mark.parametrize(
    "family", [name if name == "gpt_oss" else pytest.param(name, marks=pytest.mark.thorough) for name in MIXTURES]
)
def test_from_training_to_a_merged_model(tmp_path, family, capsys):
    settings = tuning(tmp_path, family)
    whole = good_job(tmp_path / "whole", *settings)
    assert re.search(r"Not quantized: .*embed_tokens", capsys.readouterr().out)
    stacks = [
        each for key, each in manifest_of(whole)["base"]["weights"].items() if key.endswith("base_layer.down_proj")
    ]
    assert stacks and all(each["bits"] == 4 and len(each["shape"]) == 3 for each in stacks)

    first = good_job(tmp_path / "first", *settings, "steps=1")
    rest = good_job(tmp_path / "rest", *settings, f"resume={first['checkpoints']['last']}")
    torch.testing.assert_close(final_weights(rest), final_weights(whole))

    weights = f"model.weights={whole['checkpoints']['last']}"
    merging = "task=export", "export.base=trained", "export.merge=true", "export.dtype=fp32"
    merged = good_job(tmp_path / "merged", weights, *merging)["export"]["pretrained"]
    as_merged = f"model.name={merged}", "model.lora=null", "quantization=none"
    evaluated = good_job(tmp_path / "evaluated", *settings, *as_merged, "task=evaluate")
    assert evaluated["metrics"]["val_loss"] == pytest.approx(whole["metrics"]["val_loss"], rel=2e-3)

    generated = good_job(tmp_path / "generated", "task=generate", weights, "quantization=nf4", "generate.new_tokens=3")
    assert generated["applied"]["layers_quantized"] == whole["applied"]["layers_quantized"]


@pytest.mark.thorough
def test_a_run_that_left_its_experts_unquantized_resumes_that_way(tmp_path):
    """The first releases did, and their checkpoints keep no config."""
    settings = *tuning(tmp_path, "qwen3_moe"), "quantization.skip=[experts]"

    def without_config(*arguments):
        return {key: value for key, value in settings_notes(*arguments).items() if key != "config"}

    with mock.patch("optforge.jobs.checkpointer.settings_notes", without_config):
        first = good_job(tmp_path / "first", *settings, "steps=1")
    assert "config" not in manifest_of(first)["notes"]

    data = [each for each in settings if each.startswith("data")]
    rest = good_job(tmp_path / "rest", *data, f"resume={first['checkpoints']['last']}", "steps=2")
    assert rest["applied"]["layers_quantized"] == first["applied"]["layers_quantized"]
    assert manifest_of(rest)["step"] == 2
