"""Every named family can be estimated from its published folder, with the fusions that it trains with."""

import pytest
import torch

from optforge.parallel.model_parallel.parity import ModelParallelParityCheck
from tests import families
from tests.helpers import good_job

IN_CI = ("gpt_oss", "qwen3_5_moe")
FAMILIES = [pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.thorough]) for name in families.FAMILIES]
COMMON = ("task=estimate", "hardware=h100", "model=hf", "data=synthetic", "batch_size=2", "seq_len=128")


def estimated(tmp_path, family, *overrides):
    families.publish(tmp_path / "model", family, torch.bfloat16)
    return good_job(tmp_path / "job", *COMMON, f"model.name={tmp_path / 'model'}", *overrides)["estimate"]


def bytes_in_bf16(family):
    return 2 * sum(weight.numel() for weight in families.build(family).parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_qlora_is_estimated_with_quantized_weights(tmp_path, family):
    lora = "model.lora={r:1}", "quantization=nf4", "precision=bf16", "checkpointing=full"
    estimate = estimated(tmp_path, family, *lora, "ranks=1")
    assert estimate["step_time_ms"] > 0
    assert 0.3 < estimate["breakdown"]["parameters"] / bytes_in_bf16(family) < 1
    assert not [note for note in estimate["notes"] if "No cost is known" in note or "tests a value" in note]


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["tensor_parallel=2", "context_parallel=2", "sharding=full"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "qwen3_5_moe", "gemma4-moe"])
def test_a_mixture_with_lora_is_estimated_on_two_ranks(tmp_path, family, layout):
    estimate = estimated(tmp_path, family, "model.lora=8", "precision=bf16", "ranks=2", layout)
    assert estimate["time_breakdown_ms"]["network"] > 0


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("lfm2", marks=pytest.mark.thorough)])
def test_a_hybrid_is_estimated_with_its_whole_sequence_on_each_tensor_rank(tmp_path, monkeypatch, family):
    """That is the layout which the parity check of a real run finds."""
    layouts = []
    likely_layout = ModelParallelParityCheck.likely_layout
    monkeypatch.setattr(
        ModelParallelParityCheck, "likely_layout", lambda *args: layouts.append(likely_layout(*args)) or layouts[-1]
    )
    estimate = estimated(tmp_path, family, "ranks=2", "tensor_parallel=2")
    assert estimate["time_breakdown_ms"]["network"] > 0
    assert layouts and not any(layout.sequence_parallel for layout in layouts)
