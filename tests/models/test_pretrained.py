"""transformers, PEFT and timm models, in tiny sizes of the real architectures."""

import json
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import optforge
from optforge import RecipeError
from optforge.errors import import_extra
from optforge.jobs.context import Context
from optforge.models import hub
from optforge.models.build import build_model
from optforge.recipe.job import parse_job
from optforge.recipe.loading import compose_config
from optforge.recipe.settings import ModelSettings
from optforge.runtime.world import World
from optforge.tasks import verify
from tests.helpers import OnRanks, Training, good_job, job, share, small_gpt, token_batches

# The oldest transformers that optforge supports has only the deprecated name.
two = OnRanks(
    2,
    usual_warnings=["`gradient_checkpointing_enable` is deprecated"],
    thorough_values=["zero3", "gpt2", "resnet", "smollm2", "distilbert masked"],
)
SIZES = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=67, n_embd=16, n_layer=2, n_head=2, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
        )
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, num_key_value_heads=1, tie_word_embeddings=True)
    ),
    "gemma2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**SIZES, num_key_value_heads=1, head_dim=8)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=67,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            decoder_start_token_id=0,
            dropout_rate=0,
        )
    ),
    "distilbert": lambda: transformers.DistilBertForMaskedLM(
        transformers.DistilBertConfig(
            vocab_size=67, dim=16, hidden_dim=24, n_layers=2, n_heads=2, dropout=0, attention_dropout=0
        )
    ),
}


def labelled_batches():
    return [
        ({"input_ids": inputs.contiguous(), "labels": target.where(torch.arange(12) > 1, 1)}, None)
        for inputs, target in token_batches()
    ]


def with_own_loss(name):
    return Training(model=TINY[name], batches=labelled_batches, loss_fn=None)


@pytest.mark.parametrize("name", TINY)
def test_a_models_own_loss_matches_and_is_fused_only_where_it_is_the_same(name):
    applied = with_own_loss(name).check("micro_batch=3", "checkpointing=full").applied
    assert ("vocab_loss" in applied["fusions"]) == (name in ("gpt2", "llama", "gemma2"))
    assert ("activations" in applied["fusions"]) == (name == "gpt2")
    assert applied["blocks"] == (4 if name == "t5" else 2)


@two.case(
    ["gpt2", "llama", "t5"],
    ["full", "zero3"],
    thorough=lambda name, sharding: (name == "gpt2") == (sharding == "zero3"),
)
def own_loss_in_both_loops(name, sharding):
    for own_loop in (False, True):
        with_own_loss(name).check(f"sharding={sharding}", "micro_batch=3", own_loop=own_loop)


@two.case(["full", "zero3"])
def its_own_gradient_checkpointing_and_generate(sharding):
    def model():
        bundle = TINY["llama"]()
        bundle.gradient_checkpointing_enable()
        return bundle

    Training(model=model, batches=labelled_batches, loss_fn=None).check(f"sharding={sharding}")
    training, prompt = with_own_loss("llama"), torch.tensor([[3, 4]])
    with training.start(f"sharding={sharding}") as run:
        assert torch.equal(
            run.model.generate(prompt, max_new_tokens=3), training.build()[0].generate(prompt, max_new_tokens=3)
        )


@pytest.mark.thorough
def test_compiled_blocks_share_one_graph():
    applied = with_own_loss("llama").check("compile_mode=default", "checkpointing=full").applied
    assert (applied["blocks_compiled"], applied["compiled_graphs"], applied["graph_breaks"]) == (2, 1, {})


def tiny(name, **config):
    return [
        "model=hf",
        f"model.name={name}",
        "model.pretrained=false",
        *(f"+model.config.{k}={v}" for k, v in config.items()),
    ]


SMOL = tiny(
    "HuggingFaceTB/SmolLM2-135M-Instruct", hidden_size=18, head_dim=2, intermediate_size=24, num_hidden_layers=2
)
DISTILBERT = tiny("distilbert/distilbert-base-uncased", dim=24, hidden_dim=24, n_layers=2)
JOBS = {
    "gpt2": [*tiny("openai-community/gpt2", n_embd=24, n_layer=2), "precision=bf16"],
    "smollm2": [*SMOL, "precision=fp16"],
    "smollm2 lora chat": [
        *SMOL,
        "model.lora=2",
        "data=text",
        "data.path=CHAT",
        "seq_len=128",
        "micro_batch=1",
        "optimizer.lr=1e-2",
    ],
    "t5": tiny("google-t5/t5-small", d_model=16, d_ff=24, d_kv=4, num_layers=2, num_decoder_layers=2),
    "distilbert masked": DISTILBERT,
    "distilbert classifier lora": [*DISTILBERT, "model.classes=3", "data=synthetic", "model.lora=2"],
    "resnet": [
        "model=timm",
        "model.name=resnet18",
        "model.pretrained=false",
        "+model.config.channels=[8,8,16,16]",
        "image_size=64",
    ],
}


@two.case(JOBS, ["ddp", "full", "zero3"], thorough=lambda _, sharding: sharding == "ddp")
def passes_verify(name, sharding):
    from omegaconf import OmegaConf

    with tempfile.TemporaryDirectory() as folder:
        chats = [
            [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "one " * n}]
            for n in range(1, 40, 3)
        ]
        Path(folder, "chat.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        overrides = [
            "task=verify",
            "seq_len=16",
            "batch_size=4",
            "checkpointing=full",
            f"sharding={sharding}",
            *JOBS[name],
        ]
        config = compose_config("config", [text.replace("CHAT", f"{folder}/chat.jsonl") for text in overrides])
        events = []
        verify.run_task(
            Context(
                parse_job(OmegaConf.to_container(config, resolve=True)),
                Path(folder),
                World(torch.device("cpu")),
                events.append,
            )
        )
    verdict = events[-1]["results"]["verify"] if "results" in events[-1] else None
    assert verdict and verdict["ok"], [event["say"] for event in events if "say" in event]
    assert verdict["coupled"] == (name == "resnet")


@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "llama32_1b": 1_235_814_400,
        "gemma_2b": 2_506_172_416,
        "gpt2_large": 774_030_080,
        "t5_large": 737_668_096,
        "clip_l14": 427_944_193,
        "vit_h14": 632_047_080,
        "convnextv2_huge": 660_289_640,
    }.items(),
)
def test_presets_have_the_published_sizes(name, parameters):
    with torch.device("meta"):
        model = build_model(ModelSettings("preset", name=name)).model
    assert sum(weight.numel() for weight in model.parameters()) == parameters


@pytest.mark.parametrize(
    "overrides",
    [
        "model=clip_l14 +model.config={text_config:{num_hidden_layers:1,vocab_size:99},"
        "vision_config:{num_hidden_layers:1,image_size:28}}",
        "model=t5_large +model.config={num_layers:1,num_decoder_layers:1,vocab_size:99}",
        "model=vit_h14 +model.config={depth:1,img_size:28}",
    ],
    ids=["clip", "t5", "vit"],
)
@pytest.mark.thorough
def test_presets_train_on_synthetic_data(tmp_path, overrides):
    results = good_job(tmp_path, *overrides.split(), "steps=2", "batch_size=2", "seq_len=8", "eval_batches=1")
    assert results["config"]["data"]["kind"] == "synthetic" and results["metrics"]["val_loss"] > 0


def test_lora_and_freeze_choose_what_trains():
    def trainable(**settings):
        model = build_model(ModelSettings("tiny_gpt", layers=2, **settings)).model
        return [name for name, weight in model.named_parameters() if weight.requires_grad]

    assert len(trainable(lora=2)) == 16 and all("lora_" in name for name in trainable(lora=2))
    assert len(trainable(lora={"r": 2, "target_modules": ["c_attn"]})) == 4
    assert trainable(freeze=("h.*", "lm_head", "ln_f.bias")) == ["wpe.weight", "ln_f.weight"]


def test_revision_and_tokenizer_are_passed_on(monkeypatch):
    asked, real = [], transformers.AutoConfig.from_pretrained
    monkeypatch.setattr(
        transformers.AutoConfig, "from_pretrained", lambda name, **options: asked.append(options) or real(name)
    )
    fetch = hub.fetch
    monkeypatch.setattr(hub, "fetch", lambda name, file, _: fetch(name, file, None))
    settings = {"pretrained": False, "config": {"n_layer": 1, "n_embd": 12}, "tokenizer": "google-t5/t5-small"}
    bundle = build_model(ModelSettings("hf", name="openai-community/gpt2", revision="some-branch", **settings))
    assert asked[0] == {"revision": "some-branch", "trust_remote_code": False}
    assert bundle.interface.tokenizer().vocab_size == 32100


def test_the_hub_is_asked_once_for_each_file_and_then_by_commit(monkeypatch):
    asked = []

    def download(name, file, revision):
        asked.append((file, revision))
        if len(asked) == 1:
            raise huggingface_hub.errors.LocalEntryNotFoundError("The hub cannot be reached.")
        if file == "absent.json":
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return f"snapshots/abc/{file}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    found = [hub.fetch("owner/asked-once", file, None) for file in ["present.json", "absent.json"] * 3]
    present = Path("snapshots/abc/present.json")
    assert found == [None, None, present, None, present, None]
    assert asked == [("present.json", None), ("absent.json", None), ("present.json", None)]
    hub.fetch("owner/asked-once", "folder/later.json", None)
    assert asked[-1] == ("folder/later.json", "abc")


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in job(tmp_path, "model=timm", "model.name=resnet18")["reason"]
    assert import_extra("json", "none", "a test") is json


def test_custom_model_and_data_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_parts.py").write_text(
        "import torch\n"
        "def model(width): return torch.nn.Linear(width, 1)\n"
        "def data(samples):\n"
        "    x = torch.randn(samples, 3, generator=torch.Generator().manual_seed(0))\n"
        "    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    parts = [
        "model=custom",
        "model._target_=my_parts.model",
        "+model.width=3",
        "data=custom",
        "data._target_=my_parts.data",
        "+data.samples=99",
    ]
    assert "model.loss" in job(tmp_path, *parts)["reason"]
    assert good_job(tmp_path, *parts, "model.loss=torch.nn.MSELoss", "optimizer.lr=0.2")["metrics"]["val_loss"] < 0.05


def test_attention_reaches_a_transformers_model():
    from torch.profiler import profile

    def eager():
        config = transformers.LlamaConfig(**SIZES)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    training = Training(model=eager, batches=labelled_batches, loss_fn=None)
    with training.start("attention=flash") as run, profile() as recorded:
        run.step(*labelled_batches()[0])
    assert any("flash_attention" in event.key for event in recorded.key_averages())
    assert run.model.config._attn_implementation == "eager"


def test_a_hub_kernel_is_used_or_the_reason_is_given(monkeypatch):
    pytest.importorskip("kernels")
    from types import SimpleNamespace

    from transformers.integrations import hub_kernels

    calls = []

    def attention(query, key, value, softmax_scale=None, causal=False, **_):
        calls.append(1)
        heads_first = (part.transpose(1, 2) for part in (query, key, value))
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)

    def get_kernel(name, **_):
        if name.endswith("absent"):
            raise FileNotFoundError("no build for this system")
        return SimpleNamespace(flash_attn_func=attention, flash_attn_varlen_func=attention)

    monkeypatch.setattr(hub_kernels, "get_kernel", get_kernel)
    with pytest.raises(RecipeError, match="no build for this system"):
        with_own_loss("llama").start("attention.kernel=kernels-community/absent")
    with pytest.raises(RecipeError, match="not a transformers model"):
        Training().start("attention.kernel=kernels-community/absent")
    with_own_loss("llama").check("attention.kernel=kernels-community/mock")
    assert len(calls) == 8


def on_meta(make):
    with torch.device("meta"):
        return make()


@two.case(["ddp", "full", "hybrid", "zero2", "zero3"])
def a_meta_model_loads_with_its_ties(sharding):
    with tempfile.TemporaryDirectory() as folder:
        stored = {name: value for name, value in Training().start_weights().items() if name != "wte.weight"}
        save_file(stored, f"{folder}/model.safetensors")
        outcome = Training(model=lambda: on_meta(small_gpt), options={"weights": folder}).under(f"sharding={sharding}")
    outcome.assert_equals(Training().plain())
    assert outcome.weights["wte.weight"] is outcome.weights["lm_head.weight"]


@two.case(["full", "zero3"])
def a_rotary_table_is_right_on_every_rank(sharding):
    stored = with_own_loss("llama").start_weights()
    training = Training(lambda: on_meta(TINY["llama"]), labelled_batches, None, options={"weights": stored})
    training.under(f"sharding={sharding}").assert_equals(with_own_loss("llama").plain())


@two.case(["full", "zero3"])
def no_rank_holds_a_whole_meta_model(sharding):
    def make():
        return small_gpt(width=128, layers=16)

    stored = {name: value.detach() for name, value in make().named_parameters()}
    size = sum(value.nbytes for value in stored.values())
    with optforge.track_memory() as memory:
        before = memory.allocated_bytes
        run = Training(model=lambda: on_meta(make), options={"weights": stored}).start(f"sharding={sharding}")
    with run:
        assert run.step(*share(token_batches()[0])).loss.isfinite()
    # ZeRO-3 also sets aside a master copy and a gradient buffer for its half.
    assert 0.5 < (memory.peak_bytes - before) / size < {"full": 0.75, "zero3": 2.3}[sharding], (
        memory.peak_bytes - before
    ) / size


def test_model_meta_from_the_command_line(tmp_path):
    TINY["llama"]().save_pretrained(tmp_path / "model", max_shard_size="4KB")
    overrides = ["model=hf", f"model.name={tmp_path / 'model'}", "data=synthetic", "steps=2", "seq_len=8"]
    overrides.append("save.final=false")
    plain, meta = (good_job(tmp_path, *overrides, f"model.meta={meta}")["metrics"]["losses"] for meta in (False, True))
    assert meta == plain


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "Pass weights="),
        ({}, "have no wte.weight"),
        ({"wte.weight": torch.ones(2)}, r"shape \(2,\)"),
        ("absent", "no .safetensors"),
    ],
)
def test_weights_that_do_not_fit_are_named(weights, message):
    with pytest.raises(RecipeError, match=message):
        optforge.apply_recipe(on_meta(small_gpt), torch.optim.SGD, optforge.Recipe(), weights=weights)


def test_a_meta_buffer_that_nothing_fills_is_refused():
    model = on_meta(lambda: nn.Linear(2, 2))
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(RecipeError, match="buffer table"):
        optforge.apply_recipe(model, torch.optim.SGD, optforge.Recipe(), weights=nn.Linear(2, 2).state_dict())


test_on_two_ranks = two.as_test()
