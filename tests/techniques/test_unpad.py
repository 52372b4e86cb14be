"""A batch without its padding, or packed, trains as the padded one does."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

from optforge.kernels import linear_cross_entropy as chunked_loss
from optforge.kernels import tiled_attention
from optforge.kernels.sizes import rounded_up
from optforge.losses import builtin
from optforge.models.partial import add_lora
from optforge.runtime import private
from optforge.techniques.unpad.decoder import decoder_of
from optforge.techniques.unpad.kernel_checks import HeadSizes, dropout_mismatch
from optforge.techniques.unpad.parity import UnpadParityCheck
from optforge.techniques.unpad.rows import Padded
from optforge.tracing.operator_costs import work_of
from optforge.tracing.operators import Op
from tests.helpers import OnRanks, Training, small_gpt, token_batches
from tests.models.test_pretrained import SIZES, TINY

two = OnRanks(2)
MODELS = {name: TINY[name] for name in ("llama", "gpt2")} | {"ours": small_gpt}
MODELS["qwen3"] = lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, num_key_value_heads=1))
LEAKING = {
    "state space": lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES, state_size=4)),
    "convolution": lambda: transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**SIZES, num_key_value_heads=1, layer_types=["conv", "full_attention"])
    ),
    "own positions": lambda: transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=67, hidden_size=16)),
}


def padded_batches(side="right", steps=4, size=6, length=12):
    generator, batches = torch.Generator().manual_seed(2), []
    for _ in range(steps):
        tokens = torch.randint(3, 67, (size, length), generator=generator)
        mask = torch.arange(length) < torch.randint(2, length, (size, 1), generator=generator)
        mask = mask.flip(1) if side == "left" else mask
        batches.append(({"input_ids": tokens, "attention_mask": mask.long()}, tokens.masked_fill(~mask, -100)))
    return batches


def next_token_loss(output, labels):
    logits = getattr(output, "logits", output)
    assert logits.shape[:2] == labels.shape
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def padded(name="llama", side="right", **changes):
    settings = {"batches": functools.partial(padded_batches, side), "loss_fn": next_token_loss}
    return Training((MODELS | LEAKING)[name], **settings | changes)


def own_loss_batches(side):
    return [(inputs | {"labels": labels}, None) for inputs, labels in padded_batches(side)]


def was_unpadded(outcome):
    return "unpad" in outcome.applied["fusions"] and "ran_padded" not in outcome.applied


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_trains_the_same(name, side):
    assert was_unpadded(padded(name, side).check())


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("extra", ["micro_batch=4", "checkpointing=full", "checkpointing=selective"])
def test_with_the_models_own_loss(side, extra):
    assert was_unpadded(padded(batches=functools.partial(own_loss_batches, side), loss_fn=None).check(extra))


def test_in_a_loop_of_the_users_own():
    assert was_unpadded(padded().check(own_loop=True))


def test_the_command_lines_batches_need_no_mask():
    assert was_unpadded(Training(loss_fn=builtin.token_loss).check())


def test_it_can_be_switched_off():
    assert "unpad" not in padded().check("fusion.unpad=false").applied["fusions"]


@two.case(["ddp", "full", "zero3"], ["left"])
def on_ranks(sharding, side):
    assert was_unpadded(padded(side=side).check(f"sharding={sharding}", "micro_batch=2"))


@pytest.mark.parametrize("name", LEAKING)
def test_a_model_whose_records_would_meet_is_given_them_apart(name):
    outcome = padded(name).check(atol=1e-4)
    assert was_unpadded(outcome)
    assert ("varlen_attention" in outcome.applied.get("not_fused", {})) == (name == "own positions")


def test_a_loss_that_reads_the_padding_keeps_it():
    training = padded(loss_fn=lambda out, labels: next_token_loss(out, labels) + out.logits.square().mean())
    assert training.check().applied["ran_padded"] == "the loss reads the outputs at the padding"


def test_a_mask_with_holes_keeps_its_padding():
    def batches():
        found = padded_batches()
        for inputs, _ in found:
            inputs["attention_mask"][0] = torch.arange(12) != 3
        return found

    assert "between its tokens" in padded(batches=batches).check().applied["ran_padded"]


class Operators(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.ops.append(Op.of(func, args, kwargs or {}, result))
        return result


def steady_operators(batch, *overrides):
    with padded(loss_fn=None).start(*overrides) as run:
        run.step(batch)
        with Operators() as seen:
            run.step(batch)
    return seen.ops


def test_only_real_tokens_are_multiplied_and_no_mask_is_made():
    ((inputs, labels),) = padded_batches(steps=1, size=9, length=53)
    batch = inputs | {"labels": labels}
    ours, whole = steady_operators(batch), steady_operators(batch, "fusion.unpad=false", "fusion.vocab_loss=false")
    flops = [sum(work_of(op).flops for op in ops if op.base in ("mm", "addmm", "addmm_")) for ops in (ours, whole)]
    assert 0.95 < flops[0] / (flops[1] * inputs["attention_mask"].float().mean()) < 1.1

    def squares(ops):
        return [s for op in ops for s in op.outputs if len(s.shape) > 1 and s.shape[-1] == s.shape[-2] >= 53]

    assert squares(whole) and not squares(ours)


def test_no_logits_are_computed_without_a_label(monkeypatch):
    assert rows_of_logits(monkeypatch, "cpu") == [rounded_up(count) for count in label_counts()]


def rows_of_logits(monkeypatch, device):
    """How many rows the chunked loss computed, in each step."""
    step = mock.Mock(wraps=chunked_loss._softmax_step)
    monkeypatch.setattr(chunked_loss, "_softmax_step", step)
    Training(loss_fn=builtin.token_loss, device=device).check("fusion.unpad=false", atol=1e-4)
    return [len(call.args[0]) for call in step.call_args_list]


def label_counts():
    return [int((target != -100).sum()) for _, target in token_batches()]


@pytest.mark.parametrize(("stored", "precision"), [(torch.bfloat16, "fp16"), (torch.float16, "bf16")])
def test_adapters_train_on_a_base_in_the_other_half_precision(stored, precision):
    def model():
        return add_lora(MODELS["llama"]().to(stored), 4, "causal")

    training = Training(model, functools.partial(own_loss_batches, "right"), loss_fn=None)
    outcome = training.under(f"precision={precision}")
    assert was_unpadded(outcome)
    assert outcome.losses == pytest.approx(training.under(f"precision={precision}", "fusion.unpad=false").losses, 1e-2)


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_filler_of_many_short_records_is_no_long_record(side):
    real = (torch.arange(8) < torch.full((129, 1), 4)).numpy()
    rows = Padded(real[:, ::-1] if side == "left" else real)
    total = rounded_up(int(rows.computed.sum()))
    cu_seqlens = rows.cu_seqlens(total)
    tail = total - 129 * 4
    assert cu_seqlens[129] == 129 * 4 and cu_seqlens[-1] == total
    assert tail >= 28 and np.diff(cu_seqlens).max() <= max(4, tail / 8)


def test_attention_dropout_is_found_by_running_the_model():
    with_dropout = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, attention_dropout=0.1))
    size = with_dropout.config.head_dim
    assert UnpadParityCheck(decoder_of(with_dropout)).heads_with_dropout == {(size, size)}
    assert UnpadParityCheck(decoder_of(small_gpt(dropout=0.1))).heads_with_dropout == {(9, 9)}
    assert UnpadParityCheck(decoder_of(MODELS["llama"]())).heads_with_dropout == set()


def test_a_kernel_that_drops_other_weights_in_its_backward_pass_is_found(monkeypatch):
    def drawing_twice(*operands, **options):
        forward, backward = (F.scaled_dot_product_attention(*operands, **options) for _ in range(2))
        return backward + (forward - backward).detach()

    check = functools.partial(dropout_mismatch.__wrapped__, torch.device("cpu"), torch.float32, HeadSizes(64, 64))
    assert check() is None
    monkeypatch.setattr(tiled_attention, "_TORCH_ATTENTION", drawing_twice)
    assert "dropout" in check().reason


@pytest.mark.thorough
def test_compile_meets_few_shapes():
    training = padded("ours", batches=functools.partial(padded_batches, steps=12))
    outcome = training.check("compile_mode=default", atol=1e-4)
    assert was_unpadded(outcome) and outcome.applied["compiled_graphs"] <= 3 and not outcome.applied["graph_breaks"]


def packed_batches():
    """Two rows each, of the records in `token_batches`."""
    found = []
    for tokens, labels in token_batches(steps=6, size=4, length=6):
        positions = torch.arange(6).repeat(2, 2)
        found.append(({"input_ids": tokens.reshape(2, 12), "position_ids": positions}, labels.reshape(2, 12)))
    return found


def assert_packed_trains_as_apart(name, *overrides, atol=1e-5, **changes):
    apart = Training(MODELS[name], lambda: token_batches(steps=6, size=4, length=6), builtin.token_loss, **changes)
    outcome = Training(MODELS[name], packed_batches, builtin.token_loss, **changes).under(*overrides)
    outcome.assert_equals(apart.plain(), atol)
    return outcome


def cacheless(name):
    model = TINY[name]()
    model.config.use_cache = False
    return model


MODELS["cacheless"] = functools.partial(cacheless, "llama")


@pytest.mark.parametrize("name", ["ours", "cacheless"])
def test_packed_records_do_not_see_each_other(name):
    assert was_unpadded(assert_packed_trains_as_apart(name))
    assert_packed_trains_as_apart(name, "fusion=none")


@two.case(["ours", "cacheless"])
def packed_rows_in_a_pipeline(name):
    assert_packed_trains_as_apart(name, "pipeline=1f1b", "pipeline.stages=2")


test_on_two_ranks = two.as_test()
