"""Jobs on chats with images, held to a plain loop over what the model's own processor gives for each chat."""

import functools

import pytest
import torch
import transformers
from torch.nn import functional as F

from optforge.techniques.huggingface import tower_weights
from tests import image_families
from tests.helpers import final_weights, good_job, in_ci, job, main
from tests.image_families import as_processed, chats, chats_file, picture
from tests.tiny_pretrained import fine_tune

FAMILIES = ("gemma3", "gemma4", "qwen3_vl", "qwen2_5_vl", "qwen3_5", "mistral3", "llama4", "llava")
RATE = 0.005  # Gemma 4 does not scale its attention scores, and at a higher rate it multiplies rounding errors.
PLAIN = ("optimizer=sgd", f"optimizer.lr={RATE}", "optimizer.momentum=0", "optimizer.weight_decay=0", "clip_norm=null")
PLAIN += ("schedule=constant", "schedule.warmup=0", "data.val_fraction=0", "steps=2", "batch_size=4")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return functools.cache(lambda family: image_families.publish(root / family, family))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Four chats, with 2, 0, 1 and 1 images."""
    return chats_file(tmp_path_factory.mktemp("data") / "chats.jsonl")


def plain_loop(family, folder, trains_vision=False):
    """Returns the weights and the losses of two steps, in which each chat runs alone."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).train()
    for weight in tower_weights(model):
        weight.requires_grad_(trains_vision)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    samples = [as_processed(family, chat) for chat in chats()]
    targets = [sample.pop("labels")[0, 1:] for sample in samples]
    learned = sum(int((target != -100).sum()) for target in targets)
    losses = []
    for _ in range(2):
        pairs = zip(samples, targets, strict=True)
        sums = [F.cross_entropy(model(**sample).logits[0, :-1], target, reduction="sum") for sample, target in pairs]
        loss = sum(sums) / learned
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses


def assert_as_plain(results, family, folder, trains_vision=False):
    weights, losses = plain_loop(family, folder, trains_vision)
    assert results["metrics"]["losses"] == pytest.approx(losses, rel=1e-4)
    trained = final_weights(results)
    assert any("layers.0" in key for key in trained)
    torch.testing.assert_close(trained, {key: weights[key] for key in trained}, atol=4e-6, rtol=0)


@pytest.mark.parametrize("family", in_ci(FAMILIES, "gemma3"))
def test_a_fine_tune_gives_the_weights_of_a_plain_loop(tmp_path, published, data, family):
    results = good_job(tmp_path, *fine_tune(published(family), data), *PLAIN)
    assert_as_plain(results, family, published(family))
    assert {"unpad", "vocab_loss"} <= set(results["applied"]["fusions"]), results["applied"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "overrides",
    [
        "micro_batch=1 model.train_vision=true data.workers=1",
        "ranks=2 sharding=full micro_batch=1",
        "data.streaming=true checkpointing=full",
    ],
)
@pytest.mark.parametrize("family", ["gemma4", "qwen2_5_vl"])
def test_so_does_one_that_is_split_or_streamed(tmp_path, published, data, family, overrides):
    results = good_job(tmp_path, *fine_tune(published(family), data), *PLAIN, *overrides.split())
    assert_as_plain(results, family, published(family), trains_vision="train_vision" in overrides)


@pytest.mark.thorough
@pytest.mark.parametrize("streaming", [False, True])
def test_a_job_validates_generates_and_resumes_exactly(tmp_path, published, data, streaming):
    shown = data.parent / "pictures" / "0-0.png"
    common = (*fine_tune(published("llava"), data), f"data.val_path={data}", f"data.streaming={streaming}")
    common += ("model.lora=4", "batch_size=3", "schedule=constant", "schedule.warmup=0")
    whole = good_job(tmp_path / "whole", *common, "steps=3")

    common += (f"save.dir={tmp_path / 'saved'}", "resume=auto")
    first = good_job(tmp_path / "a", *common, "steps=1", "generate.at_eval=true", f"generate.images=[{shown}]")
    resumed = good_job(tmp_path / "b", *common, "steps=3")
    assert len(first["generate"]["texts"]) == 1
    assert resumed["metrics"]["val_loss"] == whole["metrics"]["val_loss"]
    torch.testing.assert_close(final_weights(resumed), final_weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize("family", in_ci(FAMILIES, "qwen3_vl"))
def test_generating_gives_the_tokens_of_transformers(tmp_path, published, data, family):
    files = [data.parent / "pictures" / name for name in ("0-0.png", "0-1.png", "2-0.png")]
    arguments = ("task=generate", "model=hf", f"model.name={published(family)}", "generate.new_tokens=5")
    prompts = "generate.prompts=['<image><image>What is 0?','What is 1?','<image>What is 2?']"
    results = good_job(tmp_path, *arguments, prompts, f"generate.images=[{','.join(map(str, files))}]")

    model = transformers.AutoModelForImageTextToText.from_pretrained(published(family))
    for (question, _), tokens in zip(chats()[:3], results["generate"]["tokens"], strict=True):
        inputs = image_families.processor(family).apply_chat_template(
            [question], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        expected = model.generate(**inputs.to(torch.float32), max_new_tokens=5, do_sample=False)
        assert tokens and tokens == expected[0, inputs["input_ids"].shape[1] :].tolist()[: len(tokens)]


@pytest.mark.thorough
def test_an_export_has_a_processor_that_gives_what_was_trained_on(tmp_path, published, data):
    trained = good_job(tmp_path / "train", *fine_tune(published("qwen3_vl"), data), "model.lora=4", "steps=1")
    good_job(tmp_path / "out", "task=export", f"model.weights={trained['checkpoints']['last']}", "export.merge=true")
    (settings,) = (tmp_path / "out").rglob("config.json")
    exported = transformers.AutoProcessor.from_pretrained(settings.parent)
    inputs = exported.apply_chat_template(chats()[0], tokenize=True, return_dict=True, return_tensors="pt")
    expected = as_processed("qwen3_vl", chats()[0])
    assert all(torch.equal(inputs[name], expected[name]) for name in ("input_ids", "pixel_values"))


@pytest.mark.thorough
def test_verify_splits_the_images_too(tmp_path, published, data):
    arguments = (*fine_tune(published("qwen3_vl"), data), "batch_size=4", "data.val_fraction=0")
    good_job(tmp_path, "task=verify", *arguments, "micro_batch=1")


def test_generating_refuses_images_for_a_model_of_text(tmp_path):
    picture(0).save(tmp_path / "a.png")
    results = job(tmp_path, "task=generate", f"generate.images=[{tmp_path / 'a.png'}]")
    assert "generate.images needs a vision-language model" in results["reason"]


def test_inspecting_shows_the_images(tmp_path, published, data):
    output = main(tmp_path, "task=inspect", *fine_tune(published("gemma3"), data), "logger=none").output
    assert output.count("<image_soft_token>(x4)") == 3 and "[the image pictures/0-1.png, 16 x 32 pixels]" in output


@pytest.mark.thorough
def test_an_estimate_says_that_it_leaves_the_vision_tower_out(tmp_path, published, data):
    output = main(tmp_path, "task=estimate", *fine_tune(published("gemma3"), data), "hardware=h100").output
    assert "vision tower" in output
