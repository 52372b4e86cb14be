"""The families that people fine-tune run unpadded and packed, past their windows, and train as a plain loop does."""

import functools

import pytest
import torch
import transformers
from benchmarks.architectures.shrinking import shrunk_model
from torch.nn import functional as F

from optforge import RecipeError
from optforge.losses import builtin
from optforge.tracing.operator_costs import work_of
from tests import families, image_families
from tests.helpers import Training
from tests.techniques.test_unpad import Operators, was_unpadded

thorough = pytest.mark.thorough
LENGTHS = (19, 5, 27, 12)
# These have between them every kind of attention. The others run only in the thorough tests.
DISTINCT = ("llama4", "gemma2", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_5")
NAMES = [name if name in DISTINCT else pytest.param(name, marks=thorough) for name in families.FAMILIES]


def records(step, lengths=LENGTHS):
    generator = torch.Generator().manual_seed(step)
    return [torch.randint(3, 250, (length,), generator=generator) for length in lengths]


def padded_batch(step, side="right", lengths=LENGTHS, labels_first_token=True):
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    rows = records(step, lengths)
    labels = [row.clone() for row in rows]
    for row in labels:
        row[0] = row[0] if labels_first_token else -100
    inputs = {
        "input_ids": pad(rows, padding_value=families.PAD),
        "attention_mask": pad([torch.ones_like(row) for row in rows]),
        "labels": pad(labels, padding_value=-100),
    }
    return inputs, None


def training(name, batch=padded_batch, changes=None, steps=2, **settings):
    model = functools.partial(families.build, name, **(changes or {}))
    return Training(model, lambda: [batch(step) for step in range(steps)], **{"loss_fn": None} | settings)


@pytest.mark.parametrize("name", NAMES)
def test_a_padded_batch_trains_the_same(name):
    assert was_unpadded(training(name).check("checkpointing=full", atol=1e-4))


@pytest.mark.parametrize("name", NAMES)
def test_so_does_one_that_is_padded_on_the_left(name):
    batch = functools.partial(padded_batch, side="left", labels_first_token=False)
    assert was_unpadded(training(name, batch).check(atol=1e-4))


def test_a_label_that_eager_attention_predicts_from_the_padding_keeps_it():
    outcome = training("gemma2", functools.partial(padded_batch, side="left")).check(atol=1e-4)
    assert "pad on the right" in outcome.applied["ran_padded"]


def shifted_batch(step):
    inputs, _ = padded_batch(step)
    labels = inputs.pop("labels").roll(-1, 1)
    labels[:, -1] = -100
    return inputs, labels


def packed_batch(step):
    """The records of `shifted_batch` in two rows, with padding at the end of the second."""
    first, second, third, fourth = records(step)
    rows = [[third, fourth], [first, second, torch.full((15,), families.PAD)]]
    labels = [[torch.cat([record[1:], torch.tensor([-100])]) for record in row] for row in rows]
    inputs = {
        "input_ids": torch.stack([torch.cat(row) for row in rows]),
        "position_ids": torch.stack([torch.cat([torch.arange(len(record)) for record in row]) for row in rows]),
    }
    inputs["attention_mask"] = (inputs["input_ids"] != families.PAD).long()
    return inputs, torch.stack([torch.cat(row) for row in labels]).masked_fill(inputs["attention_mask"] == 0, -100)


def assert_packed_trains_as_apart(name, *overrides, loss_fn=builtin.token_loss, **settings):
    outcome = training(name, packed_batch, loss_fn=loss_fn, **settings).under(*overrides)
    outcome.assert_equals(training(name, shifted_batch, loss_fn=loss_fn, **settings).plain(), 1e-4)
    return outcome


@pytest.mark.parametrize("name", NAMES)
def test_packed_records_train_as_they_do_apart(name):
    assert was_unpadded(assert_packed_trains_as_apart(name))


@pytest.mark.parametrize("with_mask", [False, True])
def test_the_padding_at_the_end_of_packed_rows_is_not_computed(with_mask):
    inputs, target = packed_batch(0)
    if not with_mask:
        del inputs["attention_mask"]
    packed = training("gemma3", lambda _: (inputs, target), steps=1, loss_fn=builtin.token_loss)
    with Operators() as seen:
        outcome = packed.under()
    outcome.assert_equals(training("gemma3", shifted_batch, steps=1, loss_fn=builtin.token_loss).plain(), 1e-4)
    assert max(op.inputs[0].shape[0] for op in seen.ops if op.base == "record_attention") <= sum(LENGTHS) + 1


@pytest.mark.parametrize("name", ["gemma3", pytest.param("gpt_oss", marks=thorough)])
def test_packed_records_stay_apart_without_the_fusion(name):
    assert "unpad" not in assert_packed_trains_as_apart(name, "fusion=none").applied["fusions"]


@pytest.mark.parametrize(
    "model_type",
    [
        "smolvlm",  # It makes a cache for its decoder.
        pytest.param("bloom", marks=thorough),  # Its whole decoder is given its records apart.
        pytest.param("llama4_text", marks=thorough),
        pytest.param("gemma4_unified", marks=thorough),
    ],
)
def test_other_architectures_are_unpadded_and_packed(model_type):
    def of(batch):
        return Training(lambda: shrunk_model(model_type), lambda: [batch(0)], builtin.token_loss)

    plain = of(shifted_batch).plain()
    for batch in (shifted_batch, packed_batch):
        outcome = of(batch).under()
        outcome.assert_equals(plain, 1e-4)
        assert was_unpadded(outcome)


@thorough
def test_sparse_attention_gets_its_records_apart():
    """An indexer breaks ties by the number of keys, so only the records alone can be the reference."""
    sparse = Training(lambda: shrunk_model("deepseek_v32"), lambda: [packed_batch(0)], builtin.token_loss)
    model, optimizer, _ = sparse.build()
    for record in records(0):
        loss = F.cross_entropy(model(record[None]).logits[0, :-1], record[1:], reduction="sum")
        (loss / (sum(LENGTHS) - len(LENGTHS))).backward()
    optimizer.step()
    outcome = sparse.under()
    torch.testing.assert_close(dict(outcome.weights), dict(model.state_dict()), atol=1e-4, rtol=0)
    assert was_unpadded(outcome) and "varlen_attention" not in outcome.applied.get("not_fused", {})


def test_packed_rows_with_a_cache_are_refused():
    inputs, target = packed_batch(0)
    with training("llama", loss_fn=builtin.token_loss).start() as run, pytest.raises(RecipeError, match="gets a cache"):
        run.step(inputs | {"past_key_values": transformers.DynamicCache()}, target)


def test_a_classifier_on_a_causal_decoder_is_unpadded():
    def model():
        return transformers.AutoModelForSequenceClassification.from_config(families.tiny_config("gemma2"))

    def batches():
        inputs = [padded_batch(step)[0] for step in range(2)]
        return [
            ({name: each[name] for name in ("input_ids", "attention_mask")}, torch.arange(4) % 2) for each in inputs
        ]

    classifier = Training(model, batches, lambda output, target: F.cross_entropy(output.logits, target))
    assert was_unpadded(classifier.check(atol=1e-4))


def test_an_attention_function_that_does_more_is_not_replaced(monkeypatch):
    family = transformers.models.gemma2.modeling_gemma2
    stock = family.eager_attention_forward
    trained_lengths = set()

    def with_another_softcap(*args, softcap, **options):
        trained_lengths.update([args[1].shape[2]] if torch.is_grad_enabled() else [])
        return stock(*args, softcap=softcap / 2, **options)

    monkeypatch.setattr(family, "eager_attention_forward", with_another_softcap)
    assert was_unpadded(training("gemma2").check(atol=1e-4))
    assert trained_lengths >= set(LENGTHS)


@thorough
@pytest.mark.parametrize("name", ["gpt_oss", "gemma3"])
def test_blocks_compile_without_a_break(name):
    outcome = training(name).check("compile_mode=default", atol=1e-4)
    assert was_unpadded(outcome) and not outcome.applied["graph_breaks"]


def test_the_balancing_loss_counts_no_padding():
    changes = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    assert was_unpadded(training("qwen3_moe", changes=changes).check(atol=1e-4))
    loss_fn = functools.partial(builtin.token_and_balancing_loss, 1.0)
    outcome = training("qwen3_moe", packed_batch, changes, loss_fn=loss_fn).under()
    apart = training("qwen3_moe", shifted_batch, changes, loss_fn=lambda *both: loss_fn(*both)[0])
    outcome.assert_equals(apart.plain(), 1e-4)
    assert was_unpadded(outcome)


def images(name, **settings):
    model = functools.partial(image_families.build, name)
    return Training(model, lambda: [(image_families.batch(name), None)] * 2, None, **settings)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("gemma3", "qwen3_vl") else pytest.param(name, marks=thorough)
        for name in image_families.IMAGE_FAMILIES
    ],
)
def test_a_batch_with_images_trains_the_same(name):
    assert was_unpadded(images(name).check(atol=1e-4))


def steady_operators(name, batch, *overrides):
    with training(name).start(*overrides) as run:
        run.step(*batch)
        with Operators() as seen:
            run.step(*batch)
    return seen.ops


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_half_empty_batch_multiplies_only_its_real_tokens(name):
    def matmul_flops(lengths):
        works = [work_of(op) for op in steady_operators(name, padded_batch(0, lengths=lengths))]
        return sum(work.flops for work in works if work.kind.startswith("matmul"))

    assert 0.8 < matmul_flops((128, 64, 40, 24)) / matmul_flops((64, 64, 64, 64)) <= 1.15


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "llama4"])
def test_full_rows_get_no_dense_mask(name):
    batch = functools.partial(padded_batch, lengths=(53, 53))
    assert "varlen_attention" in training(name, batch).check(atol=1e-4).applied["fusions"]

    def squares(*overrides):
        outputs = [spec for op in steady_operators(name, batch(0), *overrides) for spec in op.outputs]
        return [spec for spec in outputs if spec.shape[-2:] == (53, 53)]

    assert squares("fusion.unpad=false") and not squares()
