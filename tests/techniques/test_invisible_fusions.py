"""A fusion changes nothing that a user's code can see, on models as transformers builds them."""

import pytest
import torch
import transformers
from torch.nn import functional as F

import optforge
from optforge import RecipeError
from tests.helpers import OnRanks, Training, rank, recipe_of, shared_folder, warns_if

SIZES = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
LENGTHS = (12, 3, 7, 20)
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 9.0, 27.0]}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "phi3": {"max_position_embeddings": 64, "original_max_position_embeddings": 8, "rope_parameters": LONGROPE},
    "dynamic": {
        "max_position_embeddings": 8,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0},
    },
}


def model_of(family, **changes):
    torch.manual_seed(0)
    kind = "llama" if family == "dynamic" else family
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **FAMILIES[family], **changes})
    return transformers.AutoModelForCausalLM.from_config(config)


def records():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, 67, (length,), generator=generator) for length in LENGTHS]


def padded(side="right"):
    tokens = torch.nn.utils.rnn.pad_sequence(records(), batch_first=True, padding_side=side)
    labels = tokens.masked_fill(tokens == 0, -100)
    labels[:, 1:][tokens[:, :-1] == 0] = -100  # no padding predicts a record's first token
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def packed(with_mask=False):
    tokens = torch.cat(records())[None]
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    batch = {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
    return batch | ({"attention_mask": torch.ones_like(tokens)} if with_mask else {})


def one_update(model, batch, *overrides):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with optforge.apply_recipe(model, optimizer, recipe_of(*overrides)) as run:
        return run.step(batch).loss.item(), run.state_dict(), run.applied


def assert_as_each_record_alone(family, batch, *overrides):
    loss, weights, applied = one_update(model_of(family), batch, *overrides)
    model = model_of(family)
    expected = 0
    for record in sorted(records(), key=len):  # in this order, since dynamic scaling remembers the longest
        expected = expected + F.cross_entropy(model(record[None]).logits[0, :-1], record[1:], reduction="sum")
    expected = expected / (sum(LENGTHS) - len(LENGTHS))
    expected.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)
    return applied


@pytest.mark.parametrize("overrides", ["", "fusion=none", "attention=math", "checkpointing=full"])
@pytest.mark.parametrize("with_mask", [False, True])
def test_a_users_packed_batch_is_kept_apart(overrides, with_mask):
    assert model_of("llama").config.use_cache
    applied = assert_as_each_record_alone("llama", packed(with_mask), *overrides.split())
    assert overrides or "unpad" in applied["fusions"]


def test_a_packed_batch_is_refused_by_a_model_that_would_mix_it():
    assert_as_each_record_alone("jamba", packed())
    with pytest.raises(RecipeError, match="JambaForCausalLM cannot keep packed records apart in this run"):
        one_update(model_of("jamba"), packed(), "fusion.unpad=false", "compile_mode=default")
    encoder = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    with pytest.raises(RecipeError, match="BertForMaskedLM cannot keep those apart"):
        one_update(encoder, packed())


@pytest.mark.parametrize("overrides", ["", "micro_batch=2", "fusion=none"])
@pytest.mark.parametrize("form", ["right", "left", "packed"])
@pytest.mark.parametrize("family", ["phi3", "dynamic"])
def test_rotary_scaling_is_that_of_each_record_alone(family, form, overrides):
    assert_as_each_record_alone(family, packed() if form == "packed" else padded(form), *overrides.split())


@pytest.mark.parametrize("form", ["right", "packed"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_mixture_of_experts_is_unpadded(family, form):
    applied = assert_as_each_record_alone(family, packed() if form == "packed" else padded())
    assert "unpad" in applied["fusions"], applied.get("ran_padded")


@pytest.mark.parametrize(
    "name", ["model.embed_tokens", "model.layers.1", "model.layers.0.mlp.act_fn", "model.norm", "lm_head"]
)
@pytest.mark.parametrize("is_added_late", [False, True])
def test_a_hook_sees_what_it_sees_in_a_plain_loop(name, is_added_late):
    def hooked(model):
        seen = []
        model.get_submodule(name).register_forward_hook(lambda _, __, output: seen.append(output.detach()))
        return seen

    plain = model_of("llama")
    expected = hooked(plain)
    plain(**padded())
    model = model_of("llama")
    seen = None if is_added_late else hooked(model)
    with optforge.apply_recipe(model, torch.optim.SGD(model.parameters(), lr=0), recipe_of()) as run:
        if is_added_late:
            run.step(padded())
            assert "unpad" in run.applied["fusions"]
            seen = hooked(model)
        run.step(padded())
        assert "hook" in run.applied["ran_padded"]
    torch.testing.assert_close(seen, expected)


two = OnRanks(2)


@two.case(
    ["mixtral", "jamba", "jamba eager"],
    ["tensor_parallel=2", "context_parallel=2"],
    thorough=lambda family, layout: family == "jamba eager" and "context" in layout,
)
def a_mixture_shares_its_samples(family, layout):
    family, _, experts = family.partition(" ")
    changes = {"experts_implementation": experts} if experts else {}
    case = Training(lambda: model_of(family, **changes), lambda: [(padded(), None)] * 2, None)
    with warns_if(family == "jamba" and "context" in layout, "mamba has to see every position"):
        case.check(layout, atol=1e-4)


@two.case()
def experts_outside_the_blocks_are_summed_too():
    options = {"blocks": ["JambaMambaDecoderLayer"]}
    Training(lambda: model_of("jamba"), lambda: [(padded(), None)], None, options=options).check("tensor_parallel=2")


@two.case(["full", "zero3"])
def the_hooks_of_a_back_end_do_not_stop_unpadding(sharding):
    batch = {name: torch.cat([tensor] * 2) for name, tensor in padded().items()}
    case = Training(lambda: model_of("llama"), lambda: [(batch, None)], None)
    applied = case.check(f"sharding={sharding}").applied
    assert "unpad" in applied["fusions"], applied["ran_padded"]


@two.case(["sharding=full", "sharding=zero3", "tensor_parallel=2"])
def save_pretrained_is_refused_with_advice_that_works(layout):
    with Training(lambda: model_of("llama"), loss_fn=None).start(layout) as run, shared_folder() as folder:
        with pytest.raises(RecipeError, match=r"run\.gathered\(\)"):
            run.model.save_pretrained(folder)
        with run.gathered() as whole:
            whole.save_pretrained(folder)
        weights = run.state_dict()
        if rank() == 0:
            torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), weights)


test_on_two_ranks = two.as_test()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_validation_does_not_let_transformers_swap_the_fused_layers(tmp_path, device):
    pytest.importorskip("kernels")
    model_of("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with optforge.apply_recipe(model, optimizer, recipe_of(), device=device) as run:
        fused = model.model.norm.forward
        model.train()
        run.step(padded())
        run.evaluate([padded()])
        assert "norm" in run.applied["fusions"]
        assert model.model.norm.forward == fused
    assert model.use_kernels
