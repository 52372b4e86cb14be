"""An estimate traces the varlen attention that a windowed or an eager model really runs."""

import pytest

from tests.estimate.test_estimate import on_gpu
from tests.estimate.test_whole_models import of_transformers

SINKS = {"kind": "GptOss", "num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("model", "hardware", "precision"),
    [
        (SINKS, "h100", "bf16"),
        pytest.param(SINKS, "t4", "fp16", marks=pytest.mark.thorough),
        pytest.param({"kind": "Gemma2"}, "a100", "bf16", marks=pytest.mark.thorough),
        pytest.param({"kind": "Mistral"}, "h100", "bf16", marks=pytest.mark.thorough),
    ],
)
def test_it_saves_the_dense_mask_and_does_the_same_useful_work(model, hardware, precision):
    work = of_transformers(layers=2, hidden_size=256, intermediate_size=256, head_dim=64, sliding_window=128, **model)
    varlen, dense = (
        on_gpu(f"precision={precision}", f"fusion.unpad={is_on}", work=work, hardware=hardware)
        for is_on in ("true", "false")
    )
    assert varlen.breakdown["activations"] < 0.95 * dense.breakdown["activations"]
    assert varlen.step_time_ms < dense.step_time_ms
    assert varlen.mfu * varlen.step_time_ms == pytest.approx(dense.mfu * dense.step_time_ms, rel=0.01)
