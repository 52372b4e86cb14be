"""Fused LoRA trains as PEFT's does, in every setting of PEFT's and under every technique."""

import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import optforge
from optforge.kernels import lora
from optforge.models.partial import add_lora
from optforge.runtime import private
from tests import families
from tests.families import FAMILIES
from tests.helpers import OnRanks, recipe_of, sgd, share, token_batches
from tests.simulated_gpu import observing
from tests.techniques.fused_models import LAYER_FUSIONS, UNFUSED, decoder, lora_training, training_of, with_lora

two = OnRanks(2)
SETTINGS = {
    "usual": {},
    "dropout": {"lora_dropout": 0.3},
    "rslora": {"use_rslora": True},
    "biases": {"bias": "all", "lora_bias": True},
    "some layers": {"target_modules": ["q_proj", "v_proj", "up_proj"]},
    "ranks and scales that differ": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"k_proj": 3, "v_proj": 1}},
}


@pytest.fixture
def groups(monkeypatch):
    """How many layers each backward pass has taken together."""
    sizes = []
    group_gradients = lora.group_gradients

    def counted(called, *rest, **options):
        sizes.append(len(called))
        return group_gradients(called, *rest, **options)

    monkeypatch.setattr(lora, "group_gradients", counted)
    return sizes


def seeded(training):
    training.between = lambda step, *_: torch.manual_seed(step)
    return training


@pytest.mark.parametrize("name", SETTINGS)
def test_it_trains_as_peft_does(name, groups):
    training = seeded(training_of(lambda: with_lora(decoder(attention_bias=True, mlp_bias=True), **SETTINGS[name])))
    outcome = training.check("fusion.unpad=false")
    assert set(outcome.applied["fusions"]) >= LAYER_FUSIONS and "not_fused" not in outcome.applied
    # From the end of a block: down; gate and up; o; q, k and v.
    expected = {"dropout": [1] * 7, "some layers": [1, 2], "ranks and scales that differ": [1, 2, 1, 1, 2]}
    assert groups == expected.get(name, [1, 2, 1, 3]) * 2 * 3


def gpt2_with_lora():
    config = transformers.GPT2Config(vocab_size=67, n_embd=32, n_layer=2, n_head=2)
    return with_lora(transformers.GPT2LMHeadModel(config), fan_in_fan_out=True)


@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
@pytest.mark.parametrize("model", [gpt2_with_lora, lambda: with_lora(decoder())], ids=["gpt2", "llama"])
def test_transposed_and_quantized_bases(model, quantization, groups):
    training = seeded(training_of(model))
    fused = training.under(f"quantization={quantization}")
    assert groups
    fused.assert_equals(training.under(f"quantization={quantization}", *UNFUSED))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_is_as_accurate_as_peft_in_half_precision(precision):
    def error(*overrides):
        return training.under(f"precision={precision}", *overrides).update_error(exact, training.start_weights())

    training = lora_training(dtype=torch.bfloat16)
    exact = training_of(lambda: with_lora(decoder().bfloat16().float())).plain()
    assert error() < 1.5 * error(*UNFUSED)


@pytest.mark.parametrize(
    ("training", "words"),
    [
        (lora_training(use_dora=True), "DoRA"),
        (training_of(lambda: with_lora(decoder()).requires_grad_()), "trained too"),
    ],
)
def test_what_is_not_plain_lora_is_left_to_peft_and_named(training, words, groups):
    outcome = training.check()
    assert words in outcome.applied["not_fused"]["lora"] and "lora" not in outcome.applied["fusions"] and not groups


def test_fp32_adapters_on_a_half_base_stay_in_fp32(groups):
    assert "another dtype" in lora_training(dtype=torch.bfloat16).under().applied["not_fused"]["lora"] and not groups


def attention_of(model):
    return model.base_model.model.model.layers[0].self_attn


def double_output(_, __, output):
    return 2 * output


def in_own_checkpoint(layer):
    forward = layer.forward
    layer.forward = lambda x: checkpoint(forward, x, use_reentrant=False)


CHANGES = {
    "hook on A": lambda model: attention_of(model).k_proj.lora_A.default.register_forward_hook(double_output),
    "hook on the base": lambda model: attention_of(model).q_proj.base_layer.register_forward_hook(double_output),
    "another input": lambda model: attention_of(model).k_proj.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "output changed in place": lambda model: attention_of(model).v_proj.register_forward_hook(lambda *a: a[2].mul_(2)),
    "one layer checkpointed": lambda model: in_own_checkpoint(attention_of(model).q_proj),
    "one layer merged": lambda model: attention_of(model).v_proj.merge(),
    "one layer disabled": lambda model: attention_of(model).k_proj.enable_adapters(False),
    "another scale": lambda model: attention_of(model).k_proj.scale_layer(3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_during_the_run_is_followed(name):
    training = lora_training()
    training.between = lambda step, model, _: step == 1 and CHANGES[name](model)
    training.check("fusion.unpad=false")


def test_an_export_is_pefts(tmp_path):
    training = lora_training()
    tokens, target = token_batches()[0]
    with training.start() as run:
        run.step(tokens, target)
        run.model.save_pretrained(tmp_path)
        expected = run(tokens).logits
    torch.manual_seed(0)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(decoder(), tmp_path)(tokens).logits, expected)


class _CountsBaseProducts(private.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() in ("aten::mm", "aten::addmm_") and set(args[-1].shape) <= {16, 32, 48}:
            self.count += min(args[-2].shape) > 4 and args[-2].shape[1] >= 16
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("checkpointing", ["full", "selective"])
def test_checkpointing(checkpointing):
    def base_products(*overrides):
        with training.start(*overrides) as run, _CountsBaseProducts() as counted:
            run.step(*training.batches()[0])
        return counted.count

    training = seeded(lora_training(lora_dropout=0.3))
    training.check(f"checkpointing={checkpointing}", "fusion.unpad=false")
    training = lora_training(r=2)
    training.check(f"checkpointing={checkpointing}")
    recomputed = base_products(f"checkpointing={checkpointing}") - base_products()
    assert recomputed == (0 if checkpointing == "selective" else 2 * 6)  # nothing needs the output of `down_proj`


@pytest.mark.parametrize(
    "overrides", ["quantization=nf4 checkpointing=selective", pytest.param("", marks=pytest.mark.thorough)]
)
@pytest.mark.thorough
def test_compiled(overrides, monkeypatch):
    from optforge.kernels import lora_compiled

    calls = []
    monkeypatch.setattr(lora_compiled, "group_gradients", lambda *args: calls.append(1) or lora.group_gradients(*args))
    training = training_of(lambda: with_lora(decoder(attention_bias=True), bias="all"))
    compiled = training.under("compile_mode=default", *overrides.split())
    compiled.assert_equals(training.under(*overrides.split(), *UNFUSED))
    assert len(calls) == 3 * 2 * 7 and not compiled.applied["graph_breaks"]


@two.case(["ddp", "full", "zero3", "full checkpointing=full", "none tensor_parallel=2", "none pipeline=1f1b"])
def on_two_ranks(layout):
    training = training_of(lambda: with_lora(decoder()), batches=lambda: token_batches(3, 4, 6))
    outcome = training.check(*f"sharding={layout}".split())
    assert set(outcome.applied["fusions"]) >= LAYER_FUSIONS


@two.case()
def quantized_and_gathered_in_half():
    training = lora_training(dtype=torch.bfloat16)
    settings = "precision=bf16", "quantization=nf4", "sharding=full"
    fused, unfused = training.under(*settings), training.under(*settings, *UNFUSED)
    start = unfused.weights | {name: value for name, value in training.start_weights().items() if "lora" in name}
    assert fused.update_error(unfused, start) < 0.05 and "not_fused" not in fused.applied


test_on_two_ranks = two.as_test()


@pytest.mark.cuda
@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize("overrides", ["", "quantization=nf4 checkpointing=full cuda_graphs=step"])
def test_on_a_gpu(overrides):
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0)
    precision = "precision=bf16" if has_bf16 else "precision=fp16"
    # In fp16 the unfused loss overflows at the first loss scale, and would skip an update that the fused one makes.
    reference = precision if has_bf16 else "precision=fp32"
    on_cpu = [each for each in overrides.split() if "graphs" not in each]
    steps = 5 if overrides else 1
    expected = lora_training(steps=steps).under(reference, *on_cpu, *UNFUSED)
    training = lora_training("cuda", steps)
    outcome = training.under(precision, *overrides.split())
    start = expected.weights | {name: value for name, value in training.start_weights().items() if "lora" in name}
    assert outcome.update_error(expected, start) < 0.05
    assert set(outcome.applied["fusions"]) >= LAYER_FUSIONS and "not_fused" not in outcome.applied
    assert not overrides or outcome.applied["replays"] > 0


@pytest.mark.cuda
@pytest.mark.simulated_only
@pytest.mark.parametrize(("quantization", "decodings"), [("none", 0), ("nf4", 14)])
def test_the_launches_of_a_block(quantization, decodings):
    def launches(blocks):
        training = training_of(lambda: with_lora(decoder(num_hidden_layers=blocks).bfloat16(), r=8), "cuda")
        batch = share(training.batches()[0])
        with training.start("precision=bf16", f"quantization={quantization}") as run:
            run.step(*batch)
            with observing() as calls:
                run.step(*batch)
        assert not [call.stalls for call in calls if "wait" in str(call.stalls)]
        return sum(len(call.events) for call in calls)

    assert launches(3) - launches(2) <= 80 + decodings


@pytest.mark.parametrize(
    "family",
    [name if name in ("gemma4-moe", "phi3") else pytest.param(name, marks=pytest.mark.thorough) for name in FAMILIES],
)
def test_no_default_adapter_of_a_named_family_runs_the_code_of_peft(family, monkeypatch):
    model = add_lora(families.build(family), {"r": 8}, "causal")
    tokens = torch.randint(3, 120, (2, 11))
    with optforge.apply_recipe(model, sgd, recipe_of()) as run:
        run.step({"input_ids": tokens, "labels": tokens})
        # Both kinds of PEFT's layers check their arguments first.
        monkeypatch.delattr(peft.tuners.lora.LoraLayer, "_check_forward_args")
        assert run.step({"input_ids": tokens, "labels": tokens}).grad_norm > 0
        assert "lora" in run.applied["fusions"] and "lora" not in run.applied.get("not_fused", {})
