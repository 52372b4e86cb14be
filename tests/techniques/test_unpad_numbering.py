"""Decoders that number their tokens in their own way run in one row, and train as a plain loop does."""

import functools

import pytest
import torch
import transformers
from benchmarks.architectures.shrinking import shrunk_config, shrunk_model

from optforge.losses import builtin
from optforge.techniques.unpad.decoder import decoder_of
from optforge.techniques.unpad.parity import UnpadParityCheck
from tests.helpers import Training
from tests.techniques.test_mixers import only_if_thorough, runs_in_one_row
from tests.techniques.test_unpad_families import packed_batch, padded_batch, shifted_batch

KINDS = ["roberta", "bart"]
TYPES = [*KINDS, *only_if_thorough("xmod", "marian", "blenderbot-small", "trocr")]
POSITIONS = 48  # A batch has 63 tokens, so its one row is longer than the table of positions.


def model_of(model_type):
    config = shrunk_config(model_type)
    config.max_position_embeddings = POSITIONS
    return transformers.AutoModelForCausalLM.from_config(config)


def training(model_type, batch, steps=1, **settings):
    def batches():
        return [batch(step) for step in range(steps)]

    return Training(functools.partial(model_of, model_type), batches, builtin.token_loss, **settings)


def with_a_pad_in_a_record(model_type, batch):
    """Puts the pad, which RoBERTa does not count, into the first record. That is in row 1 of a packed batch."""

    def changed(step):
        inputs, target = batch(step)
        inputs["input_ids"][int("position_ids" in inputs), 2] = shrunk_config(model_type).pad_token_id
        return inputs, target

    return changed


@pytest.mark.parametrize("model_type", TYPES)
def test_padded_and_packed_records_keep_their_positions(model_type):
    plain = training(model_type, with_a_pad_in_a_record(model_type, shifted_batch)).plain()
    for batch in (shifted_batch, packed_batch):
        outcome = training(model_type, with_a_pad_in_a_record(model_type, batch)).under("checkpointing=full")
        outcome.assert_equals(plain, 1e-5)
        assert runs_in_one_row(outcome)


@pytest.mark.parametrize("model_type", KINDS)
def test_packed_rows_that_keep_their_shape(model_type):
    def nearly_full_rows(step):
        inputs, target = packed_batch(step)
        inputs = {name: rows[:, :24] for name, rows in inputs.items()}
        return inputs, target[:, :24]

    def same_records(step):
        inputs, target = shifted_batch(step)
        return {name: rows[:3, :24] for name, rows in inputs.items()}, target[:3, :24]

    outcome = training(model_type, nearly_full_rows).under()
    outcome.assert_equals(training(model_type, same_records).plain(), 1e-5)
    assert runs_in_one_row(outcome)


@pytest.mark.parametrize("model_type", KINDS)
@pytest.mark.parametrize("gives_positions", [False, True])
def test_left_padding_and_given_positions_count_as_in_a_plain_loop(model_type, gives_positions):
    """RoBERTa follows position_ids that it is given, and BART ignores them."""

    def batch(step):
        inputs, _ = padded_batch(step, side="left")
        target = inputs.pop("labels")
        if gives_positions:
            inputs["position_ids"] = inputs["attention_mask"].cumsum(1) + 7
        return inputs, target

    assert runs_in_one_row(training(model_type, batch).check(atol=1e-5))


def test_a_numbering_that_only_looks_like_robertas_is_not_used(monkeypatch):
    def counting_pads_too(input_ids, padding_idx, *_):
        return torch.arange(input_ids.shape[1]).expand_as(input_ids) + padding_idx + 1

    model = model_of("roberta")
    embeddings = type(model.roberta.embeddings)
    monkeypatch.setattr(embeddings, "create_position_ids_from_input_ids", staticmethod(counting_pads_too))
    check = UnpadParityCheck(decoder_of(model))
    assert check.mismatch_with_varlen("right") and check.numbering is None


def test_an_encoders_states_are_not_taken_for_the_decoders_tokens():
    """They have the batch's shape here, and in one row each record would attend to those of all."""

    def batch(step):
        inputs, target = shifted_batch(step)
        shape = (*target.shape, shrunk_config("bart").d_model)
        return inputs | {"encoder_hidden_states": torch.randn(shape, generator=torch.Generator())}, target

    assert "other inputs" in training("bart", batch).check(atol=1e-5).applied["ran_padded"]


def test_a_bias_that_attention_hands_to_its_block_is_kept():
    model = functools.partial(shrunk_model, "gpt_neox_japanese")
    assert runs_in_one_row(Training(model, lambda: [shifted_batch(0)], builtin.token_loss).check(atol=1e-5))
