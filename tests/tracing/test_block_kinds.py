"""Which blocks a parity check takes for the same, in models as transformers builds them."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from optforge.techniques.blocks import find_blocks
from optforge.techniques.unpad.decoder import Decoder
from optforge.techniques.unpad.parity import UnpadParityCheck
from optforge.tracing import parity
from optforge.tracing.block_kinds import block_kinds

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 6, "vocab_size": 32, "pad_token_id": 0}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 4}


def build(family, settings):
    return AutoModel.from_config(AutoConfig.for_model(family, **SIZES, **settings))


@pytest.mark.parametrize(
    ("family", "settings", "first_of_its_kind"),
    [
        ("llama", {}, [0, 0, 0, 0, 0, 0]),
        ("diffllama", {}, [0, 0, 0, 0, 0, 0]),  # Its `lambda_init` follows the depth.
        ("qwen2", LATE_WINDOW, [0, 0, 0, 0, 4, 4]),
        ("smollm3", {}, [0, 0, 0, 3, 0, 0]),
        ("gemma2", {}, [0, 1, 0, 1, 0, 1]),
    ],
)
def test_a_setting_makes_a_new_kind_and_the_depth_does_not(family, settings, first_of_its_kind):
    with torch.device("meta"):
        model = build(family, settings)
    kinds = block_kinds(find_blocks(model), model.config)
    assert [kinds.index(kind) for kind in kinds] == first_of_its_kind


def test_a_setting_that_only_the_config_holds_makes_a_new_kind():
    model = build("llama", {"layer_types": ["full_attention"] * 5 + ["sliding_attention"]})
    assert len(set(block_kinds(find_blocks(model), model.config))) == 2


def test_the_check_of_a_large_model_sees_a_window_that_only_its_last_blocks_have(monkeypatch):
    monkeypatch.setattr(parity, "_MOST_WEIGHTS_RUN", 0)
    check = UnpadParityCheck(Decoder(build("qwen2", LATE_WINDOW), "forward"))
    assert check.mismatch_with_varlen("right") is None
    assert "windows" in check.features
