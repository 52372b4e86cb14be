"""A stated count needs nothing of losses/infer/, so no change in torch's autograd nodes can break a built-in job."""

import pkgutil
import sys

import pytest
import torch
import transformers

from optforge.losses import infer, zero_counts
from optforge.losses.builtin import token_loss
from optforge.models.tokenizer import load_tokenizer
from tests.hand_losses import CLASS_WEIGHTS, LOSSES, RAGGED, WITH_EMPTY_PARTS, sequences, tagging
from tests.helpers import Training, good_job, job, small_gpt, token_batches
from tests.losses.test_losses import check_named_terms
from tests.tiny_pretrained import fine_tune, publish, sums

FEW = ("steps=2", "batch_size=4", "eval_batches=1", "save.final=false")
SIZES = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
CLIP_TOWER = "num_hidden_layers:1,hidden_size:16,intermediate_size:16,num_attention_heads:2"


@pytest.fixture
def no_reader(monkeypatch):
    """Importing any file of losses/infer/ raises."""
    for module in pkgutil.iter_modules(infer.__path__, f"{infer.__name__}."):
        monkeypatch.setitem(sys.modules, module.name, None)


@pytest.fixture
def no_graph(no_reader, monkeypatch):
    """Not even the guard for a count of zero may touch the graph."""
    monkeypatch.setattr(zero_counts, "_Guard", None)


def saved(model, folder):
    model.save_pretrained(folder / "base")
    load_tokenizer(None).save(folder / "base")
    return "model=hf", f"model.name={folder / 'base'}"


def own_causal(folder):
    return "model.layers=1", "model.width=16", "seq_len=16"


def causal(folder):
    return fine_tune(publish(folder / "base"), sums(folder / "sums.jsonl"))


def experts(folder):
    base = publish(folder / "base", "mixtral", num_local_experts=4, num_key_value_heads=2, output_router_logits=True)
    return fine_tune(base, sums(folder / "sums.jsonl"))


def masked(folder):
    return (
        *saved(transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), folder),
        "data=synthetic",
        "seq_len=16",
    )


def seq2seq(folder):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=256, decoder_start_token_id=0, **sizes)
    )
    return *saved(model, folder), "data=text", f"data.path={sums(folder / 'sums.jsonl')}"


def classification(folder):
    return "model=encoder", "model.layers=1", "model.width=16", "seq_len=16"


def images(folder):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **SIZES))
    return *saved(model, folder), "data=synthetic"


def images_and_texts(folder):
    towers = f"text_config:{{{CLIP_TOWER},vocab_size:99}},vision_config:{{{CLIP_TOWER},image_size:28}}"
    return "model=clip_l14", f"+model.config={{{towers}}}", "seq_len=8", "allow_resplit=true"


JOBS = [own_causal, causal, experts, masked, seq2seq, classification, images, images_and_texts]


@pytest.mark.parametrize(("micro_batch", "rule"), [(4, "whole batch"), (3, "mean, by the stated count")])
@pytest.mark.parametrize("settings_of", JOBS)
@pytest.mark.thorough
def test_every_built_in_job_trains_and_validates_without_the_reader(no_graph, tmp_path, settings_of, micro_batch, rule):
    results = good_job(tmp_path / "job", *settings_of(tmp_path), *FEW, f"micro_batch={micro_batch}")
    assert results["metrics"]["loss"] > 0 and results["metrics"]["val_loss"] > 0
    assert results["applied"]["loss_rule"] in (rule, "mean, by the stated count")
    assert ("balancing_loss" in results["metrics"]) == (settings_of is experts)


def test_clip_refuses_a_split_that_would_take_away_negatives(tmp_path):
    results = job(tmp_path / "job", *images_and_texts(tmp_path), *FEW, "micro_batch=3", "allow_resplit=false")
    assert results["status"] == "refused" and "negatives" in results["reason"]


@pytest.mark.parametrize("micro_batch", ["null", 2])
def test_a_loss_that_states_no_count_does_need_the_reader(no_reader, micro_batch):
    with pytest.raises(ImportError, match=r"optforge\.losses\.infer"):
        tagging("mask").under(f"micro_batch={micro_batch}")


@pytest.mark.parametrize("fused", ["true", "false"])
def test_a_built_in_loss_weights_by_valid_tokens_even_where_there_are_none(no_graph, fused):
    def batches():
        for inputs, target in token_batches():
            target = target.clone()
            target[:2] = -100
            target[2, 3:] = -100
            yield inputs, target

    training = Training(model=small_gpt, batches=lambda: list(batches()), loss_fn=token_loss)
    training.check("micro_batch=2", f"fusion.vocab_loss={fused}")


def test_a_loop_of_ones_own_does_not_take_the_count_of_loss_fn():
    training = tagging("mask", options={"loss_fn": token_loss})
    applied = training.check("micro_batch=2", own_loop=True).applied
    assert applied["loss_rule"] == "mean, by the count that the loss divides by"


def test_a_users_count_that_is_not_zero_leaves_the_graph_alone(no_graph):
    tagging("mask", [RAGGED] * 2, options={"count_fn": lambda _, target: target["mask"].sum()}).check("micro_batch=2")


@pytest.mark.parametrize("name", ["mask", "reciprocal", "normalised mask", "smoothed"])
def test_a_users_count_of_zero_makes_no_nan(no_reader, name):
    def count_fn(_, target):
        weights = CLASS_WEIGHTS[target["ids"]] if name == "smoothed" else 1
        return (weights * target["mask"]).sum()

    options = {"count_fn": count_fn}
    tagging(name, WITH_EMPTY_PARTS, options=options).check("micro_batch=2")
    nothing = tagging(name, [[0] * 7], options=options).under()
    assert nothing.losses == nothing.norms == [0]


def test_stated_terms_and_a_count_in_run_backward_need_no_reader(no_reader):
    check_named_terms("micro_batch=2")
    check_named_terms("micro_batch=2", own_loop=True)

    training = tagging("mask", WITH_EMPTY_PARTS)
    with training.start("micro_batch=2") as run:
        for batch in training.batches():
            for inputs, target in run.microbatches(*batch):
                run.backward(training.loss_fn(run(inputs), target), count=target["mask"].sum())
            run.update()
        torch.testing.assert_close(run.state_dict(), training.plain().weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["mask", "reciprocal", "normalised mask", "smoothed"])
@pytest.mark.parametrize("lengths", [[0, 0], [3, 5]], ids=str)
def test_a_count_that_only_the_device_knows(name, lengths):
    """The guard keeps the gradient as it is, unless the count is zero."""
    training = tagging(name)
    inputs, target = sequences(lengths)
    logits = training.build()[0](inputs).detach().requires_grad_()
    (plain,) = torch.autograd.grad(LOSSES[name](logits, target), logits)

    loss = LOSSES[name](logits, target)
    zero_counts.guard_zero_count(loss, target["mask"].sum())
    loss.backward()
    assert torch.equal(logits.grad, plain if any(lengths) else torch.zeros_like(plain))
