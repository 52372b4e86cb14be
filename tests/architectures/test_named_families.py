"""The checks of scripts/sweep_architectures on the families that people fine-tune most, as they are published."""

import pytest
from benchmarks.architectures import plain_loop, shrinking
from benchmarks.architectures.checks import Checks, Mismatch
from benchmarks.architectures.sweep import check_architecture
from benchmarks.architectures.table import CHECKS, page

from tests import families


def checks_of(name, folder):
    return Checks(families.publish(folder / "model", name), families.auto_class(name), folder)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_family_trains_and_exports_as_a_plain_loop_does(name, tmp_path):
    checks = checks_of(name, tmp_path)
    by_default = checks.default()
    assert {"unpad", "vocab_loss"} <= set(by_default["fusions"])
    assert "varlen_attention" not in by_default.get("not_fused", {})
    assert {"unpad", "vocab_loss"} <= set(checks.packed()["fusions"])
    assert {"unpad", "vocab_loss", "lora"} <= set(checks.qlora()["fusions"])


@pytest.mark.parametrize("check", ["default", "qlora"])
def test_a_check_notices_an_update_that_is_one_percent_off(check, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_loop, "LEARNING_RATE", 1.01 * plain_loop.LEARNING_RATE)
    with pytest.raises(Mismatch, match="off the plain loop's"):
        getattr(checks_of("llama", tmp_path), check)()


def test_a_shrunk_hybrid_keeps_each_kind_of_layer_and_a_short_window():
    assert shrinking.shrunk_config("qwen3_next").layer_types == ["linear_attention", "full_attention"]
    gemma = shrinking.shrunk_config("gemma3").text_config
    assert gemma.layer_types == ["sliding_attention", "full_attention"] and gemma.sliding_window == shrinking.WINDOW


@pytest.mark.thorough
def test_the_page_has_a_row_for_what_ran_and_names_what_did_not():
    text = page([check_architecture(model_type, list(CHECKS)) for model_type in ("gpt2", "blip")])
    assert "| `gpt2` |  | yes | exact | exact | exact |" in text
    assert text.rstrip().endswith("`blip`.")
