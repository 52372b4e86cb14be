"""A batch without its padding, or packed, trains as the padded one does."""

import functools

import pytest
import torch
import transformers
from torch.nn import functional as F

from optforge.models import built
from optforge.runtime import private
from optforge.techniques.fusions import chunked_loss
from optforge.techniques.unpad import record_attention
from optforge.techniques.unpad.evidence import against_kernel
from optforge.techniques.unpad.rows import rounded_up
from optforge.tracing.operator_costs import work_of
from optforge.tracing.operators import Op
from tests.helpers import OnRanks, Training, small_gpt, token_batches
from tests.models.test_pretrained import SIZES, TINY
from tests.parallel.test_steady_step import no_host_reads
from tests.techniques.test_graphs import device  # noqa: F401

two = OnRanks(2)
MODELS = {name: TINY[name] for name in ("llama", "gpt2")} | {"ours": small_gpt}
MODELS["qwen3"] = lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, num_key_value_heads=1))
LEAKING = {
    "state space": lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES, state_size=4)),
    "convolution": lambda: transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**SIZES, num_key_value_heads=1, layer_types=["conv", "full_attention"])
    ),
    "own positions": lambda: transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=67, hidden_size=16)),
    "window": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=4)
    ),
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
    assert was_unpadded(Training(loss_fn=built.token_loss).check())


def test_it_can_be_switched_off():
    assert "unpad" not in padded().check("fusion.unpad=false").applied["fusions"]


@two.case(["ddp", "full", "zero3"], ["left"])
def on_ranks(sharding, side):
    assert was_unpadded(padded(side=side).check(f"sharding={sharding}", "micro_batch=2"))


@pytest.mark.parametrize("name", LEAKING)
def test_a_model_whose_records_would_meet_runs_padded(name):
    applied = padded(name).check(atol=1e-4).applied
    assert "unpad" not in applied["fusions"] and applied["ran_padded"]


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


@pytest.mark.parametrize("as_gpu", [False, True])
def test_no_logits_are_computed_without_a_label(monkeypatch, as_gpu):
    rows, step = [], chunked_loss._softmax_step
    monkeypatch.setattr(chunked_loss, "runs_as_gpu", lambda _: as_gpu)
    monkeypatch.setattr(chunked_loss, "_softmax_step", lambda x, *rest: (rows.append(len(x)), step(x, *rest))[1])
    Training(loss_fn=built.token_loss).check("fusion.unpad=false")
    assert rows == [rounded_up(int((target != -100).sum())) for _, target in token_batches()]


def test_more_labels_than_the_host_knew_of_are_not_dropped_in_silence(monkeypatch):
    monkeypatch.setattr(chunked_loss, "runs_as_gpu", lambda _: True)
    options = chunked_loss.LossOptions(torch.float32, -100, True, False, True, 2)
    assert chunked_loss.chunked_cross_entropy(
        torch.ones(5, 3), torch.ones(7, 3), None, torch.arange(5), options
    ).isnan()


def test_a_steady_step_reads_nothing():
    batches = own_loss_batches("left")
    with padded(loss_fn=None).start() as run:
        for inputs, _ in batches[:3]:
            run.step(inputs)
        with no_host_reads():
            run.step(batches[3][0])
        assert "unpad" in run.applied["fusions"]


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
    apart = Training(MODELS[name], lambda: token_batches(steps=6, size=4, length=6), built.token_loss, **changes)
    outcome = Training(MODELS[name], packed_batches, built.token_loss, **changes).under(*overrides)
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


@pytest.mark.parametrize("name", ["ours", "cacheless"])
def test_packed_rows_are_captured(device, name):  # noqa: F811
    outcome = assert_packed_trains_as_apart(name, "cuda_graphs=step", atol=1e-4, device=device)
    assert outcome.applied["replays"] and was_unpadded(outcome)


def test_a_padded_batch_is_captured_with_its_padding(device):  # noqa: F811
    outcome = Training(loss_fn=built.token_loss, device=device).check("cuda_graphs=step", atol=1e-4)
    assert "unpad" not in outcome.applied["fusions"]


@two.case(["ours", "cacheless"])
def packed_rows_in_a_pipeline(name):
    assert_packed_trains_as_apart(name, "pipeline=1f1b", "pipeline.stages=2")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_gpus_kernels_take_these_arguments(dtype):
    query, key = (torch.empty(40, heads, 64, dtype=dtype, device="meta", requires_grad=True) for heads in (4, 2))
    bounds = torch.empty(5, dtype=torch.int32, device="meta")
    mixed = record_attention.attend_on_gpu(query, key, key, bounds, 40, 0.0, 0.125)
    assert mixed.shape == query.shape and mixed.requires_grad


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_variable_length_kernels(dtype):
    assert against_kernel(torch.device("cuda"), dtype) is None


@pytest.mark.cuda
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("extra", ["checkpointing=none", "checkpointing=selective", "compile_mode=default"])
def test_on_a_gpu(side, extra):
    training = padded(side=side, device="cuda")
    assert was_unpadded(training.check(extra, atol=1e-4))
    half = training.under(extra, "precision=bf16")
    assert was_unpadded(half) and half.update_error(training.plain(), training.start_weights()) < 0.1


test_on_two_ranks = two.as_test()
