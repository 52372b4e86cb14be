"""RMSNorm, rotary positions and gated MLPs are fused where a layer computes them, and nowhere else."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.llama import modeling_llama

from optforge.kernels import gated, norm, rotary
from tests.helpers import SMALL, Training, main, vector_batches
from tests.techniques.fused_models import LAYER_FUSIONS, UNFUSED, decoder, logits_loss, training_of

ALL = {"norm", "rotary", "gated_mlp"}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
FAMILIES = {
    "llama": (ALL, {}),
    "qwen3": (ALL, {}),  # norms over each head
    "gemma3_text": (ALL, {}),  # 1 + weight, and GELU
    "gemma4_text": (ALL, {"vocab_size_per_layer_input": 67, "global_head_dim": 16}),  # turns one tensor at a time
    "phi3": (ALL, {}),  # one projection for the gate and the values
    "olmo2": (ALL, {}),  # rounds after the weight
    "glm4": (ALL, {}),  # turns adjacent features, and only half of them
    "deepseek_v3": (ALL, _LATENT | {"num_key_value_heads": 4}),  # reads adjacent features, and writes halves
    "llama4_text": (ALL, {"intermediate_size_mlp": 48, "num_local_experts": 2}),  # a table of complex numbers
    "lfm2": (ALL, {}),  # other names, and no activation module
    "cohere": ({"rotary", "gated_mlp"}, {}),  # a LayerNorm
    "gpt_oss": ({"norm", "rotary"}, {"num_local_experts": 4, "num_experts_per_tok": 2}),  # tables of half the width
    "gpt_neox": ({"rotary"}, {}),
    "nanochat": ({"norm", "rotary"}, {}),  # norms with no weight, and turns the other way
}
KERNELS = {"norm": norm.FORWARD, "rotary": rotary.ROTATE, "gated_mlp": gated.FORWARD}


@pytest.fixture
def used(monkeypatch):
    """The fusions whose kernel, or on a CPU its reference, has run."""
    names = set()

    def watch(name, kernel, attribute):
        inner = getattr(kernel, attribute)
        monkeypatch.setattr(kernel, attribute, lambda *args: names.add(name) or inner(*args))

    for name, kernel in KERNELS.items():
        watch(name, kernel, "reference")
        watch(name, kernel, "fast")
    return names


def family_training(family, device="cpu", steps=3):
    return training_of(lambda: decoder(family, **FAMILIES[family][1]), device, steps)


def fused_in(outcome):
    return LAYER_FUSIONS & set(outcome.applied["fusions"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_in_a_plain_loop(family, used):
    outcome = family_training(family).check()
    assert fused_in(outcome) == used == FAMILIES[family][0]
    left_alone = {"cohere": {"norm"}, "gpt_oss": {"gated_mlp"}}  # gpt-oss's experts clamp their features.
    assert set(outcome.applied.get("not_fused", ())) == left_alone.get(family, set())


def dtypes_of_outputs(training, *overrides):
    seen = []
    with training.start(*overrides) as run:
        for name, module in run.model.named_modules():
            if name.endswith(("norm", "self_attn", "mlp", "down_proj")):
                module.register_forward_pre_hook(lambda _, args: seen.extend(each.dtype for each in args))
                module.register_forward_hook(lambda _, __, output: seen.append(output[0].dtype))
        run.step(*training.batches()[0])
    return seen


@pytest.mark.parametrize("precision", ["bf16", "bf16_true"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "olmo2"])
def test_half_precision_keeps_each_layers_dtype_and_accuracy(family, precision):
    training = family_training(family)
    fused, unfused = [f"precision={precision}"], [f"precision={precision}", *UNFUSED]
    assert dtypes_of_outputs(training, *fused) == dtypes_of_outputs(training, *unfused)
    exact, start = training.plain(), training.start_weights()
    own, usual = (training.under(*each).update_error(exact, start) for each in (fused, unfused))
    assert own < 1.5 * usual


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "glm4", "deepseek_v3"])
def test_a_family_on_a_gpu(family, used):
    training = family_training(family, "cuda", steps=1)
    outcome = training.under("precision=bf16")
    assert outcome.update_error(family_training(family, steps=1).plain(), training.start_weights()) < 0.05
    assert used == ALL and "not_fused" not in outcome.applied


@pytest.mark.parametrize("name", sorted(ALL))
def test_each_switch_turns_its_fusion_off(name, used):
    assert fused_in(family_training("llama").under(f"fusion.{name}=false")) == used == ALL - {name}


def test_nothing_is_left_behind():
    original = modeling_llama.apply_rotary_pos_emb
    training = family_training("llama")
    with training.start() as run:
        with pytest.raises(RuntimeError):
            run.model.model.layers[0].self_attn(torch.ones(1, 2, 3), None)
        assert modeling_llama.apply_rotary_pos_emb is original
    assert not any("forward" in vars(module) for module in run.model.modules())


@pytest.mark.parametrize("hooked", ["mlp.act_fn", "mlp.gate_proj", "self_attn.q_proj", "input_layernorm"])
def test_a_hook_sees_and_keeps_what_it_would_in_a_plain_loop(hooked):
    def between(step, model, _):
        if step == 0:
            layer = model.get_submodule(f"model.layers.0.{hooked}")
            layer.register_forward_hook(lambda _, __, output: kept.append(output))

    training = training_of(decoder, between=between)
    kept = []
    training.plain()
    expected = kept
    kept = []
    outcome = training.under("fusion.unpad=false")
    torch.testing.assert_close(kept, expected, atol=1e-5, rtol=0)
    assert ("not_fused" in outcome.applied) == (hooked == "mlp.act_fn")


def test_a_gradient_penalty():
    def between(_, model, __):
        penalized[:] = [model.model.layers[0].input_layernorm.weight]

    def loss_fn(output, target):
        loss = logits_loss(output, target)
        (gradient,) = torch.autograd.grad(loss, penalized, create_graph=True)
        return loss + gradient.square().sum()

    penalized = []
    training = training_of(lambda: decoder(attn_implementation="eager"), loss_fn=loss_fn, between=between)
    assert fused_in(training.check()) == ALL


class Scaler(nn.Module):
    """An RMSNorm under another name."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(1 + torch.randn(6) / 4)
        self.tiny = 1e-3
        self.factor = 1.0

    def forward(self, x):
        return self.factor * self.gain * self.normed(x)

    def normed(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.tiny).sqrt()


class LlamaRMSNorm(Scaler):
    def normed(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.tiny)


SEEN = []


class Recording(Scaler):
    def forward(self, x):
        SEEN.append(x)
        return self.gain * self.normed(x)


class Counting(Scaler):
    def forward(self, x):
        self.factor += 1
        return self.gain * self.normed(x)


class Feedforward(nn.Module):
    """A gated MLP under another name, whose gate comes second."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(10, 6)
        self.values = nn.Linear(6, 10)
        self.valve = nn.Linear(6, 10)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        return self.out(self.drop(self.values(x) * F.silu(self.valve(x))))


class LlamaMLP(Feedforward):
    def forward(self, x):
        return self.out(self.values(x).clamp(max=50) * F.silu(self.valve(x)))


class ExactGelu(Feedforward):
    def forward(self, x):
        return self.out(self.values(x) * F.gelu(self.valve(x)))


class Residual(Feedforward):
    def forward(self, x):
        return x + self.out(self.values(x) * F.silu(self.valve(x)))


class RarelyDropping(Feedforward):
    def __init__(self):
        super().__init__()
        self.drop.p = 1e-6


def around(layer, **changes):
    return Training(lambda: nn.Sequential(nn.Linear(6, 6), layer()), vector_batches, F.mse_loss, **changes)


@pytest.mark.parametrize(("layer", "fusion"), [(Scaler, "norm"), (Feedforward, "gated_mlp")])
def test_a_layer_is_known_by_what_it_computes(layer, fusion, used):
    assert fused_in(around(layer).check()) == used == {fusion}


@pytest.mark.parametrize("layer", [LlamaRMSNorm, Recording, Counting, LlamaMLP, ExactGelu, Residual, RarelyDropping])
def test_a_layer_that_does_anything_else_is_left_alone_and_named(layer, used):
    outcome = around(layer).check()
    (reason,) = outcome.applied["not_fused"].values()
    assert reason.startswith(layer.__name__) and fused_in(outcome) == used == set()


@pytest.mark.parametrize(
    ("layer", "change"),
    [
        (Scaler, lambda layer: setattr(layer, "factor", 2.0)),
        (Scaler, lambda layer: setattr(layer, "tiny", 1.0)),
        (Feedforward, lambda layer: setattr(layer.drop, "p", 1.0)),
        (Feedforward, lambda layer: setattr(layer, "drop", nn.Tanh())),
    ],
)
def test_a_setting_that_changes_during_the_run_is_followed(layer, change):
    around(layer, between=lambda step, model, _: step == 2 and change(model[1])).check()


def test_a_rotary_function_of_another_kind_is_left_alone_and_named(monkeypatch, used):
    def turn_queries_only(q, k, cos, sin):
        return q * cos[:, None] + q.flip(-1) * sin[:, None], k

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", turn_queries_only)
    outcome = training_of(decoder).check()
    assert "apply_rotary_pos_emb" in outcome.applied["not_fused"]["rotary"] and "rotary" not in used


def test_the_console_says_what_was_not_fused(tmp_path):
    decoder("cohere", vocab_size=256).save_pretrained(tmp_path / "cohere")
    settings = [each for each in SMALL if not each.startswith("model.")]
    done = main(tmp_path, *settings, "model=hf", "model.name=cohere", "data=synthetic")
    assert "Not fused, norm: CohereLayerNorm computes something other than RMSNorm" in done.output
