"""Layers that mix positions without attention functions are found, and keep the records of a row apart."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.qwen3_5 import modeling_qwen3_5

from optforge.kernels import delta_rule_chunks
from optforge.losses import builtin
from optforge.techniques.mixers import mixers, private, whole_decoder
from optforge.techniques.mixers.finding import find_mixers
from optforge.techniques.mixers.records import Records, group_records
from optforge.techniques.mixers.stand_ins import stand_ins_in
from optforge.techniques.patches import Patches
from tests import families
from tests.helpers import Training
from tests.techniques.fused_models import without_inductor
from tests.techniques.test_unpad import was_unpadded
from tests.techniques.test_unpad_families import packed_batch, padded_batch, shifted_batch

thorough = pytest.mark.thorough
_SIZES = {"vocab_size": families.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": families.PAD}
_HYBRID = {**_SIZES, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_SETTINGS = {
    "mamba": {**_SIZES, "state_size": 4},
    "mamba2": {**_SIZES, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 16},
    "falcon_h1": {**_HYBRID, **_MAMBA_2, "mamba_d_ssm": 64},
    "jamba": {**_HYBRID, "num_experts": 1, "num_experts_per_tok": 1, "attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {**_SIZES, "num_heads": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "mpt": {**_SIZES, "n_heads": 2, "max_seq_len": 32},  # A row of records is longer than its table of biases.
    "bloom": {**_SIZES, "n_head": 2},
}
# For each model, the last part of its mixers' names, and whether they are told about records.
MIXERS = {
    "llama": set(),
    "qwen3_5": {("linear_attn", True)},
    "lfm2": {("conv", True)},
    "mamba2": {("mixer", True)},
    "falcon_h1": {("mamba", True)},
    "mamba": {("mixer", False)},
    "jamba": {("mamba", False)},
    "gpt_neo": {("attention", False)},
    "mpt": {("attn", False)},
}


def only_if_thorough(*names):
    return [pytest.param(name, marks=thorough) for name in names]


def build(name):
    if name in families.FAMILIES:
        return families.build(name)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **_SETTINGS[name]))


def training(name, batch=padded_batch, steps=2, **settings):
    settings = {"loss_fn": None if batch is padded_batch else builtin.token_loss} | settings
    return Training(functools.partial(build, name), lambda: [batch(step) for step in range(steps)], **settings)


def assert_packed_trains_as_apart(name, *overrides, **settings):
    outcome = training(name, packed_batch, **settings).under(*overrides)
    outcome.assert_equals(training(name, shifted_batch, **settings).plain(), 1e-4)
    return outcome


def runs_in_one_row(outcome):
    return was_unpadded(outcome) and "varlen_attention" not in outcome.applied.get("not_fused", ())


@pytest.mark.parametrize("name", MIXERS)
def test_the_mixers_are_found_by_what_they_do(name):
    decoder = build(name).get_decoder().eval()
    with torch.no_grad():
        found = find_mixers(decoder, lambda tokens: decoder(input_ids=tokens, use_cache=False))
    assert {(path.rpartition(".")[2], mixer.is_told) for path, mixer in found.items()} == MIXERS[name]


@pytest.mark.parametrize("name", ["jamba", "mpt", *only_if_thorough("falcon_h1", "gpt_neo", "mamba2")])
def test_a_padded_batch_trains_the_same(name):
    assert runs_in_one_row(training(name).check("checkpointing=full", atol=1e-4))


@pytest.mark.parametrize("name", ["mamba2", "gpt_neo", *only_if_thorough("mamba", "falcon_h1")])
def test_packed_records_train_as_they_do_apart(name):
    assert runs_in_one_row(assert_packed_trains_as_apart(name, "checkpointing=selective"))


@pytest.mark.parametrize("name", ["mamba", "gpt_neo", "bloom"])
def test_records_that_share_a_call_as_on_a_gpu_stay_apart(name, monkeypatch):
    for module in (mixers, whole_decoder):
        monkeypatch.setattr(module, "padding_worth_a_call", lambda device: 10)
    assert was_unpadded(assert_packed_trains_as_apart(name))


def test_records_of_similar_lengths_share_a_call():
    lengths = np.array([4, 9, 0, 10, 1, 4])
    starts = lengths.cumsum() - lengths
    assert [group.starts.tolist() for group in group_records(starts, lengths, 2)] == [[13, 4], [0, 24], [23]]
    assert [group.lengths.tolist() for group in group_records(starts, lengths, None)] == [[10], [9], [4], [4], [1]]


@thorough
@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "mamba2"])
def test_a_mixer_that_is_told_compiles_as_one_graph(name):
    with contextlib.nullcontext() if name == "qwen3_5" else without_inductor():
        outcome = assert_packed_trains_as_apart(name, "compile_mode=default", "checkpointing=full")
    assert runs_in_one_row(outcome) and outcome.applied["blocks_compiled"] == 2
    assert not outcome.applied.get("graph_breaks")


@thorough
def test_a_mixer_that_gets_its_records_apart_compiles_in_pieces():
    with without_inductor(), pytest.warns(UserWarning, match="compiled in pieces"):
        assert runs_in_one_row(training("gpt_neo").check("compile_mode=default", "checkpointing=full", atol=1e-4))


def test_the_gated_delta_rule_is_fused_for_full_rows_too():
    original = modeling_qwen3_5.torch_chunk_gated_delta_rule
    full_rows = functools.partial(padded_batch, lengths=(70, 70))
    with mock.patch.object(delta_rule_chunks, "backward", wraps=delta_rule_chunks.backward) as kernel:
        assert "mixers" in training("qwen3_5", full_rows, loss_fn=None).check(atol=1e-4).applied["fusions"]
        assert kernel.call_count == 2
        training("qwen3_5", full_rows, loss_fn=None).under("fusion.mixers=false")
        assert kernel.call_count == 2
    assert modeling_qwen3_5.torch_chunk_gated_delta_rule is original


def test_kimis_delta_rule_forgets_at_each_record():
    with torch.device("meta"):
        layer = KimiLinearDeltaAttention(transformers.KimiLinearConfig(), layer_idx=0)
    (stand_in,) = [each for each in stand_ins_in(layer) if "delta" in each.name]
    query, key, value = torch.randn(3, 1, 12, 2, 4)
    operands = (query, key, value, -0.01 * torch.rand(1, 12, 2, 4), torch.rand(1, 12, 2))
    cu_seqlens = torch.tensor([0, 5, 12], dtype=torch.int32)
    together, _ = stand_in.function(*operands, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)
    alone, _ = stand_in.original(*(tensor[:, 5:] for tensor in operands), use_qk_l2norm_in_kernel=True)
    torch.testing.assert_close(together[:, 5:], alone)


def test_each_recomputation_gets_the_records_of_its_own_call():
    """Two calls come before one backward pass, under the checkpointing of `transformers`."""
    decoder = build("mamba").get_decoder()
    tokens = torch.randint(3, 250, (1, 12))
    cuts = [(5, 7), (9, 3), (12,)]

    def gradients(outputs):
        decoder.zero_grad()
        sum((output * torch.linspace(-1, 1, 32)).square().sum() for output in outputs).backward()
        return [weight.grad.clone() for weight in decoder.parameters()]

    def decode(input_ids):
        return decoder(input_ids=input_ids, use_cache=False).last_hidden_state

    expected = gradients([decode(record) for lengths in cuts for record in tokens.split(lengths, 1)])
    with torch.no_grad():
        found = find_mixers(decoder.eval(), decode)
    decoder.train().gradient_checkpointing_enable()
    with Patches() as patches:
        kept_apart = mixers.Mixers(decoder, patches)
        kept_apart.keep_apart(found)
        records = [Records(torch.tensor((0, *lengths)).cumsum(0), lengths) for lengths in cuts[:2]]
        outputs = [kept_apart.call(lambda: decode(tokens), each) for each in (records[0], None, records[1])]
        torch.testing.assert_close(gradients(outputs), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(decode(tokens), outputs[1])  # No records are left over from the backward pass.


def test_a_callback_runs_when_the_backward_pass_ends():
    events = []
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: events.append("gradient"))
    output = weight * 2
    output.register_hook(lambda _: private.after_this_backward_pass(lambda: events.append("end")))
    output.backward()
    assert events == ["gradient", "end"]
