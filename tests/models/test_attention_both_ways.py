"""A model that can attend both ways never sees the token that it is trained to predict."""

import pytest
import torch
import transformers
from benchmarks.architectures import shrinking

from optforge import RecipeError
from optforge.data.splits import build_data
from optforge.interface import IGNORE
from optforge.methods.sft import Supervised
from optforge.models.hf import build_hf
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.data import DataSettings
from optforge.recipe.settings import ModelSettings
from tests import image_families

TOKENS = torch.arange(40, 64)[None]


def built(folder):
    return build_hf(ModelSettings(kind="hf", name=str(folder)))


def test_text_without_padding_is_causal_in_a_prefix_model(tmp_path):
    shrinking.shrunk_model("paligemma").save_pretrained(tmp_path)
    model = built(tmp_path).model
    for is_training in (True, False):
        model.train(is_training)
        torch.testing.assert_close(model(TOKENS).logits[:, :10], model(TOKENS[:, :10]).logits)


def test_the_prefix_of_a_chat_with_images_ends_before_its_answer(tmp_path):
    load_tokenizer(None).save(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"})
    images = transformers.SiglipImageProcessor(size={"height": 16, "width": 16}, image_seq_length=4)
    processor = transformers.PaliGemmaProcessor(images, tokenizer, image_families.LLAVA_TEMPLATE)
    processor.save_pretrained(tmp_path)
    config = shrinking.shrunk_config("paligemma")
    config.image_token_index = processor.image_token_id
    config.text_config.vocab_size = config.vocab_size = len(tokenizer)
    config.vision_config.update({"image_size": 16, "patch_size": 8})
    transformers.PaliGemmaForConditionalGeneration(config).save_pretrained(tmp_path)

    bundle = built(tmp_path)
    chats = image_families.chats_file(tmp_path / "chats.jsonl", counts=(1, 1))
    settings = DataSettings(kind="text", path=str(chats), val_fraction=0)
    inputs, labels = build_data(settings, bundle.interface, None, 0, Supervised()).train.batch([0, 1])
    last_of_prefix = int((labels[0] != IGNORE).nonzero()[0])

    def logits_with_other_token(place):
        input_ids = inputs["input_ids"].clone()
        input_ids[0, place] += 1
        return bundle.model(**inputs | {"input_ids": input_ids}).logits[0, :place]

    logits = bundle.model(**inputs).logits[0]
    assert not torch.allclose(logits_with_other_token(last_of_prefix), logits[:last_of_prefix], atol=1e-5)
    torch.testing.assert_close(logits_with_other_token(last_of_prefix + 1), logits[: last_of_prefix + 1])


@pytest.mark.parametrize(("model_type", "settings"), [("cpmant", {}), ("gemma", {"use_bidirectional_attention": True})])
def test_a_model_that_always_attends_both_ways_is_refused(model_type, settings, tmp_path):
    model = shrinking.shrunk_model(model_type)
    model.config.update(settings)
    model.save_pretrained(tmp_path)
    with pytest.raises(RecipeError, match="attends both ways"):
        built(tmp_path)
