"""In each named family as it is published, every norm, rotation and gated MLP of the language model runs fused."""

from collections import Counter

import pytest
import torch
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

from optforge.kernels import gated, norm, rotary
from optforge.techniques.huggingface import towers
from tests import families
from tests.helpers import Training, vector_batches
from tests.techniques.fused_models import training_of


@pytest.fixture
def calls(monkeypatch):
    """How often each kernel has run forward. The rotation counts the tensors that it turned, backward too."""
    counts = Counter()

    def watch(name, kernel, weight=lambda first: 1):
        inner = kernel.reference
        monkeypatch.setattr(kernel, "reference", lambda *args: counts.update({name: weight(args[0])}) or inner(*args))

    watch("norm", norm.FORWARD)
    watch("gated", gated.FORWARD)
    watch("rotary", rotary.ROTATE, len)
    return counts


def text_model(name):
    model = families.build(name)
    for tower in towers(model).values():
        tower.requires_grad_(False)
    return model


def expected_calls(model, tokens):
    """Counts the calls of a plain pass, by the names that `transformers` gives to classes and their children."""
    expected = Counter()

    def count(module, *_):
        class_name = type(module).__name__
        children = dict(module.named_children())
        if "Norm" in class_name:
            expected["norm"] += 1
        if class_name.endswith("NormGated") or "down_proj" in children or "w2" in children:
            expected["gated"] += 1
        if class_name.endswith("Attention") and getattr(module, "use_rope", True):
            expected["rotary"] += 2 if getattr(module, "is_kv_shared_layer", False) else 4

    for module in model.modules():
        module.register_forward_hook(count)
    model(tokens)
    return expected


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_layer_of_a_family_is_fused(name, calls):
    training = training_of(lambda: text_model(name), steps=1)
    ((tokens, _),) = training.batches()
    expected = expected_calls(text_model(name), tokens)
    assert expected["norm"]
    assert expected["rotary"]

    outcome = training.check("fusion.experts=false")
    assert calls == expected
    assert not {"norm", "rotary", "gated_mlp"} & set(outcome.applied.get("not_fused", ()))


class Gating(torch.nn.Module):
    def __init__(self, gated_norm):
        super().__init__()
        self.projection = torch.nn.Linear(6, 16)
        self.norm = gated_norm
        torch.nn.init.normal_(self.norm.weight)

    def forward(self, inputs):
        return self.norm(*self.projection(inputs).chunk(2, -1))


def gate_before_norm(width):
    return FalconH1RMSNormGated(width, norm_before_gate=False)


def sigmoid_gated_norm(width):
    layer = Qwen3_5RMSNormGated(width)
    layer.activation = "sigmoid"
    return layer


@pytest.mark.parametrize(
    ("gated_norm", "is_fused"), [(Qwen3_5RMSNormGated, True), (gate_before_norm, True), (sigmoid_gated_norm, False)]
)
def test_a_norm_is_fused_with_a_silu_gate_before_or_after_it(gated_norm, is_fused, calls):
    training = Training(lambda: Gating(gated_norm(8)), vector_batches, lambda output, _: output.square().mean())
    outcome = training.check()
    assert bool(calls["norm"]) == bool(calls["gated"]) == is_fused
    assert ("norm" in outcome.applied.get("not_fused", ())) != is_fused
