"""task=export, and the other tasks that take a checkpoint."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from optforge.models.gpt import Gpt, GptConfig
from optforge.models.lstm import LstmLanguageModel
from optforge.models.tokenizer import load_tokenizer
from tests.helpers import SMALL, final_weights, good_job, job

IDS = torch.tensor([list(b"a tied head")])


def exported(folder, trained, *settings):
    return good_job(folder, *settings, "task=export", f"model.weights={trained['checkpoints']['last']}")["export"]


def test_a_zero_checkpoint_of_our_gpt(tmp_path):
    settings = (*SMALL, "model.freeze=[wpe]")
    trained = good_job(tmp_path / "train", *settings, "sharding=zero2", "checkpointing=full")
    paths = exported(tmp_path / "export", trained, *settings)
    model = Gpt(GptConfig(layers=2, width=16)).eval()
    model.load_state_dict(load_file(paths["weights"]), strict=True)
    torch.testing.assert_close(model.state_dict(), final_weights(trained), atol=0, rtol=0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(paths["pretrained"])
    torch.testing.assert_close(theirs(IDS).logits, model(IDS))
    text = "naïve\n \x00漢"
    assert transformers.AutoTokenizer.from_pretrained(paths["pretrained"])(text).input_ids == list(text.encode())

    prompt = ("task=generate", "generate.new_tokens=6")
    ours = good_job(tmp_path / "generate", *settings, *prompt, f"resume={tmp_path}/train")
    again = good_job(tmp_path / "again", *prompt, "model=gpt2", f"model.name={paths['pretrained']}")
    untrained = good_job(tmp_path / "untrained", *settings, *prompt)
    assert ours["generate"] == again["generate"] != untrained["generate"]
    refused = job(tmp_path / "export", *settings, "task=export", f"model.weights={tmp_path}/train")
    assert "is not empty" in refused["reason"]


def test_any_other_model_gets_plain_weights(tmp_path):
    settings = (*SMALL, "model=lstm")
    paths = exported(tmp_path, good_job(tmp_path, *settings), *settings)
    assert list(paths) == ["weights"]
    LstmLanguageModel(256, 2, 16, 0.0).load_state_dict(load_file(paths["weights"]), strict=True)


@pytest.fixture
def llama(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    load_tokenizer(None).save(tmp_path / "base")
    sizes = ("steps=3", "seq_len=16", "batch_size=4", "eval_batches=1", "optimizer.lr=0.01", "data=synthetic")
    return (*sizes, "model=hf", f"model.name={tmp_path}/base")


def test_a_transformers_model_and_its_use_as_a_base(tmp_path, llama):
    trained = good_job(tmp_path / "train", *llama)
    paths = exported(tmp_path / "export", trained, *llama)
    model = transformers.AutoModelForCausalLM.from_pretrained(paths["pretrained"])
    torch.testing.assert_close(model.state_dict(), final_weights(trained), atol=0, rtol=0)
    model.load_state_dict(load_file(paths["weights"]), strict=True)
    assert model.config.use_cache and transformers.AutoTokenizer.from_pretrained(paths["pretrained"])("a").input_ids
    for more in ("model.lora=2", "model.meta=true"):
        based = good_job(tmp_path / more, *llama, more, "task=evaluate", f"model.weights={tmp_path}/train")
        assert based["metrics"]["val_loss"] == pytest.approx(trained["metrics"]["val_loss"], rel=1e-6)


def test_lora_as_an_adapter_and_merged(tmp_path, llama):
    import peft

    trained = good_job(tmp_path / "train", *llama, "model.lora=2")
    adapter = exported(tmp_path / "adapter", trained, *llama, "model.lora=2")["adapter"]
    merged = exported(tmp_path / "merged", trained, *llama, "model.lora=2", "export.merge=true")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before = base(IDS).logits
    wanted = peft.PeftModel.from_pretrained(base, adapter)(IDS).logits
    assert not torch.allclose(wanted, before, atol=1e-3)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(merged["pretrained"])(IDS).logits, wanted
    )
