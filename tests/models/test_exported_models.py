"""What leaves a job is what was trained: every kind of model, loaded by transformers or PEFT alone."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optforge.data.splits import build_data
from optforge.jobs.context import Context
from optforge.methods.sft import Supervised
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.job import parse_job
from optforge.runtime.world import World
from tests.helpers import good_job, job

SIZES = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}
BASES = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "tied": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "experts": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_key_value_heads=1, num_local_experts=4)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=256, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
    ),
}
LABELS = ["bad", "good", "middling"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
TRAINING = ("steps=3", "seq_len=32", "batch_size=4", "eval_batches=1", "optimizer.lr=0.02", "data=text")
HEAD, EMBEDDING = "model.lora={r:2,target_modules:[lm_head,q_proj]}", "model.lora={r:2,target_modules:[embed_tokens]}"


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def save_base(folder, name, dtype=torch.float32, added=()):
    torch.manual_seed(0)
    BASES[name]().to(dtype).save_pretrained(folder)
    load_tokenizer(None).save(folder)
    if added:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(list(added), special_tokens=True)
        tokenizer.save_pretrained(folder)
    return ("model=hf", f"model.name={folder}")


def save_records(file, records):
    file.write_text("\n".join(map(json.dumps, records)))
    return (f"data.path={file}", f"data.val_path={file}")


def records_for(kind):
    if kind == "labels":
        return [{"text": f"{label} number {n}", "label": label} for n in range(4) for label in reversed(LABELS)]
    if kind == "pairs":
        return [{"prompt": f"Count to {n}", "completion": "one " * n} for n in range(1, 7)]
    return [{"text": f"<new> sentence {n} of this text <new> goes on."} for n in range(8)]


def loss_of(model, trained, folder):
    """On the job's validation batch."""
    settings = parse_job(trained["config"])
    interface = Context(settings, folder, World(torch.device("cpu"), alone=True), print).build_model().interface
    inputs, target = build_data(settings.data, interface, settings.seq_len, 0, Supervised()).validation.batch(range(4))
    model = model.float().eval()
    if target is None:
        return model(**inputs).loss.item()
    logits = (model(inputs) if isinstance(inputs, torch.Tensor) else model(**inputs)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten()).item()


@pytest.mark.parametrize(
    ("base", "data", "settings"),
    [
        ("llama", "text", ""),
        ("tied", "text", HEAD),
        thorough("tied", "text", EMBEDDING),
        thorough("tied", "text", "model.lora={r:2,modules_to_save:[lm_head]}"),
        thorough("tied", "text", "model.lora={r:2,init_lora_weights:pissa}"),
        thorough("tied", "text", "model.lora={r:2,use_dora:true}"),
        thorough("llama", "text", "model.lora=2 model.pretrained=false"),
        thorough("tied", "added", ""),
        ("llama", "added", "model.lora=2"),
        thorough("tied", "added", "model.lora=2"),
        ("experts", "text", ""),
        thorough("experts", "text", "model.lora=2"),
        ("bert", "labels", "model.classes=3"),
        ("bert", "labels", "model.classes=3 model.lora=2"),
        thorough("llama", "labels", "model.classes=3 model.lora=2"),
        thorough("t5", "pairs", "model.lora=2"),
        ("gpt2", "added", "model=gpt2 model.lora={r:2,target_modules:[c_attn,lm_head]}"),
        thorough("gpt2", "text", "model=gpt2 model.lora=2"),
    ],
)
def test_an_export_gives_the_trained_loss(tmp_path, base, data, settings):
    source = save_base(tmp_path / "source", base, torch.bfloat16, added=["<new>"] * (data == "added"))
    files = save_records(tmp_path / "data.jsonl", records_for(data))
    trained = good_job(tmp_path / "train", *TRAINING, *source, *files, *settings.split())
    wanted = trained["metrics"]["val_loss"]
    task = {"labels": "SequenceClassification", "pairs": "Seq2SeqLM"}.get(data, "CausalLM")
    stored = torch.float32 if "pretrained=false" in settings else torch.bfloat16

    def check(name, auto, part, *more):
        # No model settings: they come from the checkpoint.
        paths = good_job(tmp_path / name, "task=export", f"model.weights={tmp_path}/train", *more)["export"]
        exact = "export.dtype=fp32" in more
        model = getattr(*auto).from_pretrained(paths[part], dtype=torch.float32 if exact else "auto")
        assert model.get_input_embeddings().weight.dtype == (torch.float32 if exact else stored)
        assert loss_of(model, trained, tmp_path) == pytest.approx(wanted, rel=1e-5 if exact else 1e-2)
        assert len(transformers.AutoTokenizer.from_pretrained(paths[part])) == 256 + (data == "added")
        if data == "labels":
            assert model.config.id2label == dict(enumerate(LABELS))
        return paths

    lora = "lora" in settings
    whole = (transformers, f"AutoModelFor{task}"), "pretrained", *["export.merge=true"] * lora
    check("exact", *whole, "export.dtype=fp32")
    paths = check("usual", *whole)
    for file in (tmp_path / "usual/export").rglob("model.safetensors"):
        assert {value.dtype for value in load_file(file).values()} == {stored}
    if lora:
        paths = check("adapter", (peft, f"AutoPeftModelFor{task}"), "adapter", "export.dtype=fp32")
        is_published = data in ("text", "pairs") and "pissa" not in settings and stored == torch.bfloat16
        assert ("base" not in paths) == is_published
    if lora and base == "bert":  # as PEFT's own examples load it, with a new pooler and head
        published = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "source", num_labels=3)
        model = peft.PeftModel.from_pretrained(published.float(), paths["adapter"])
        assert loss_of(model, trained, tmp_path) == pytest.approx(wanted, rel=1e-5)
    if data == "added":
        rows = [
            v for k, v in load_file(tmp_path / "exact/export/pretrained/model.safetensors").items() if len(v) == 257
        ]
        assert rows and all((table[256] - table[:256].mean(0)).abs().max() > 0.02 for table in rows)


@pytest.mark.parametrize(
    ("base", "data", "settings", "saved_whole"),
    [
        ("llama", "text", "model.lora={r:2,modules_to_save:[lm_head]}", ["lm_head.weight"]),
        (
            "bert",
            "labels",
            "model.classes=3 model.lora={r:2,target_modules:[query]}",
            ["bert.pooler.dense.bias", "bert.pooler.dense.weight", "classifier.bias", "classifier.weight"],
        ),
        (
            "llama",
            "added",
            "model.lora={r:2,modules_to_save:[embed_tokens,lm_head]}",
            ["lm_head.weight", "model.embed_tokens.weight"],
        ),
    ],
)
def test_of_modules_to_save_only_the_copy_trains_and_is_exported(tmp_path, base, data, settings, saved_whole):
    source = save_base(tmp_path / "source", base, added=["<new>"] * (data == "added"))
    files = save_records(tmp_path / "data.jsonl", records_for(data))
    trained = good_job(tmp_path / "train", *TRAINING, *source, *files, *settings.split())
    paths = good_job(tmp_path / "out", "task=export", f"model.weights={tmp_path}/train")["export"]

    tensors = load_file(f"{paths['adapter']}/adapter_model.safetensors")
    assert sorted(key.removeprefix("base_model.model.") for key in tensors if "lora_" not in key) == saved_whole
    trainable = sum(value.numel() for key, value in tensors.items() if "pooler" not in key)
    assert trained["metrics"]["trainable_parameters"] == trainable
    # A trained copy is no change of the base, which new classes and new tokens are.
    assert ("base" in paths) == (data != "text")
    auto = peft.AutoPeftModelForSequenceClassification if data == "labels" else peft.AutoPeftModelForCausalLM
    model = auto.from_pretrained(paths["adapter"])
    assert loss_of(model, trained, tmp_path) == pytest.approx(trained["metrics"]["val_loss"], rel=1e-5)


def test_a_trained_copy_that_is_then_frozen_stays_in_the_checkpoint(tmp_path):
    settings = (*TRAINING, *save_base(tmp_path / "source", "tied"), "model.lora={r:2,modules_to_save:[lm_head]}")
    settings += save_records(tmp_path / "data.jsonl", records_for("text"))
    good_job(tmp_path / "first", *settings)
    frozen = "model.freeze=[modules_to_save]"
    trained = good_job(tmp_path / "second", *settings, frozen, f"model.weights={tmp_path}/first")
    paths = good_job(tmp_path, "task=export", f"model.weights={tmp_path}/second")["export"]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(paths["adapter"])
    assert loss_of(model, trained, tmp_path) == pytest.approx(trained["metrics"]["val_loss"], rel=1e-5)


def test_an_adapter_on_a_fine_tuned_base_brings_that_base(tmp_path):
    settings = (*TRAINING, *save_base(tmp_path / "source", "tied"))
    settings += save_records(tmp_path / "data.jsonl", records_for("text"))
    good_job(tmp_path / "first", *settings)
    trained = good_job(tmp_path / "second", *settings, "model.lora=2", f"model.weights={tmp_path}/first")
    paths = good_job(tmp_path, "task=export", f"model.weights={tmp_path}/second")["export"]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(paths["adapter"])
    assert loss_of(model, trained, tmp_path) == pytest.approx(trained["metrics"]["val_loss"], rel=1e-5)


def test_a_merge_that_cannot_be_untied_is_refused(tmp_path):
    settings = (*TRAINING, *save_base(tmp_path / "source", "t5"), "model.lora={r:2,target_modules:[lm_head]}")
    good_job(tmp_path, *settings, *save_records(tmp_path / "data.jsonl", records_for("pairs")))
    refused = job(tmp_path / "export", "task=export", f"model.weights={tmp_path}", "export.merge=true")
    assert "lm_head.weight is tied" in refused["reason"]


def test_class_names_outlast_a_file_that_lacks_one(tmp_path):
    records = records_for("labels")
    sizes = ("model=encoder", "model.layers=1", "model.width=16", "model.classes=3", "steps=40", "optimizer.lr=0.01")
    good_job(tmp_path, *TRAINING, *sizes, *save_records(tmp_path / "all.jsonl", records))
    fewer = save_records(tmp_path / "fewer.jsonl", [record for record in records if record["label"] != "bad"])
    evaluated = good_job(tmp_path / "fewer", "task=evaluate", f"model.weights={tmp_path}", "data=text", *fewer)
    assert evaluated["metrics"]["val_accuracy"] == 1
    good_job(tmp_path / "out", "task=export", f"model.weights={tmp_path}")
    assert json.loads((tmp_path / "out/export/labels.json").read_text()) == LABELS


def test_a_timm_model_loads_by_timm_alone(tmp_path):
    import timm

    model = ("model=timm", "model.name=resnet18", "model.pretrained=false", "+model.config.channels=[8,8,8,8]")
    good_job(tmp_path, *model, "model.classes=3", "image_size=32", "steps=1", "batch_size=4", "eval_batches=0")
    paths = good_job(tmp_path / "out", "task=export", f"model.weights={tmp_path}")["export"]
    loaded = timm.create_model(f"local-dir:{paths['pretrained']}", pretrained=True)
    torch.testing.assert_close(dict(loaded.state_dict()), load_file(paths["weights"]), atol=0, rtol=0)


def test_a_checkpoint_cannot_name_code_to_run(tmp_path):
    from tests import faulty

    good_job(tmp_path, *faulty.settings("steps=1"))
    refused = job(tmp_path / "out", "task=export", f"model.weights={tmp_path}")
    assert "model._target_=tests.faulty.Model" in refused["reason"]
    good_job(tmp_path / "out", *faulty.settings(), "task=export", f"model.weights={tmp_path}")


def test_the_first_checkpoints_give_their_settings_too(tmp_path):
    from tests.helpers import ROOT

    results = good_job(tmp_path, "task=export", f"model.weights={ROOT}/tests/fixtures/format1")
    assert load_file(results["export"]["weights"])["wpe.weight"].shape == (8, 8)


def test_generation_asks_as_training_did_and_stops_at_the_end_of_the_turn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save_base(tmp_path / "source", "llama", added=["<|end|>"])
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    turns = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Fine."}]
    files = save_records(tmp_path / "chats.jsonl", [{"messages": turns}] * 4)
    good_job(
        tmp_path / "train", *TRAINING, *source, "model.name=source", *files, "data.template=chat.jinja", "steps=40"
    )
    (tmp_path / "chat.jinja").unlink()
    monkeypatch.chdir(tmp_path / "train")
    paths = good_job(tmp_path / "out", "task=export", f"model.weights={tmp_path}/train")["export"]

    def answer(prompt, *settings):
        results = good_job(tmp_path / "ask", "task=generate", f"generate.prompts='{prompt}'", *settings)
        return results["generate"]["texts"][0]

    checkpoint, export = [f"model.weights={tmp_path}/train"], ["model=hf", f"model.name={paths['pretrained']}"]
    assert answer("Well?", *checkpoint) == answer("Well?", *export) == "Fine."
    assert answer("u:Well?<|end|>a:", *checkpoint) == "Fine." != answer("Well?", *checkpoint, "generate.chat=false")
    tokenizer = transformers.AutoTokenizer.from_pretrained(paths["pretrained"])
    ids = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True)
    made = transformers.AutoModelForCausalLM.from_pretrained(paths["pretrained"]).generate(
        ids["input_ids"], max_new_tokens=20
    )
    assert tokenizer.decode(made[0]) == "u:Well?<|end|>a:Fine.<|end|>"


def test_a_closing_mark_of_several_tokens_ends_an_answer_and_tools_reach_the_prompt(tmp_path, capsys):
    (tmp_path / "chat.jinja").write_text("{% if tools %}{{ tools[0].function.name }}{% endif %}" + TEMPLATE)
    records = [
        {
            "messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": name}],
            "tools": [{"name": name}],
        }
        for name in ("up", "down")
    ]
    files = save_records(tmp_path / "chats.jsonl", records * 2)
    sizes = ("model.layers=1", "model.width=32", "steps=60", "optimizer.lr=0.01")
    good_job(tmp_path, *TRAINING, *sizes, *files, f"data.template={tmp_path}/chat.jinja")
    asking = ("task=generate", f"model.weights={tmp_path}", "generate.prompts=Go")
    for name in ("up", "down"):
        (tmp_path / "tools.json").write_text(json.dumps([{"name": name}]), encoding="utf-16")
        answer = good_job(tmp_path / name, *asking, f"generate.tools={tmp_path}/tools.json")["generate"]
        assert answer["texts"] == [name] and len(answer["tokens"][0]) == len(f"{name}<|end|>")
        assert f"Go\n{name}\n" in capsys.readouterr().out
    assert "generate.tools cannot be read" in job(tmp_path / "none", *asking, "generate.tools=absent.json")["reason"]


@pytest.mark.parametrize("kind", ["hf", "gpt2"])
def test_generation_stops_at_every_id_of_the_generation_config(tmp_path, kind):
    save_base(tmp_path / "source", "gpt2")
    asking = ("task=generate", f"model={kind}", "generate.new_tokens=8", "generate.temperature=1")
    (free,) = good_job(tmp_path, *asking, f"model.name={tmp_path}/source")["generate"]["tokens"]
    shutil.copytree(tmp_path / "source", tmp_path / "stops")
    (tmp_path / "stops/generation_config.json").write_text(json.dumps({"eos_token_id": [0, free[3]]}))
    (stopped,) = good_job(tmp_path, *asking, f"model.name={tmp_path}/stops")["generate"]["tokens"]
    assert len(free) == 8 and stopped == free[: free.index(free[3])]


def test_the_files_dtypes_overrule_a_stale_config(tmp_path):
    source = save_base(tmp_path / "source", "llama", torch.bfloat16)
    file, config = tmp_path / "source/model.safetensors", tmp_path / "source/config.json"
    norm = torch.rand(16)
    save_file(load_file(file) | {"model.norm.weight": norm}, file, {"format": "pt"})
    config.write_text(config.read_text().replace("bfloat16", "float32"))
    good_job(tmp_path, *TRAINING, *source, "data=synthetic", "precision=bf16", "model.freeze=[model.norm]")
    stored = load_file(good_job(tmp_path / "out", "task=export", f"model.weights={tmp_path}")["export"]["weights"])
    assert torch.equal(stored.pop("model.norm.weight"), norm)
    assert {value.dtype for value in stored.values()} == {torch.bfloat16}
