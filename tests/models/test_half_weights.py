"""Weights that are stored in bf16 stay in it unless they train."""

import pytest
import torch
import transformers

import optforge
from optforge.jobs.context import Context
from optforge.models.build import build_model
from optforge.parallel.placement import Placement
from optforge.recipe.job import parse_job
from optforge.recipe.settings import ModelSettings
from optforge.runtime.world import World
from tests.helpers import (
    OnRanks,
    Training,
    final_weights,
    good_job,
    recipe_of,
    sgd,
    share,
    shared_folder,
    small_gpt,
    token_batches,
)
from tests.models.test_exported_models import save_base

two = OnRanks(2, thorough_values=["frozen", "sharding=zero2", "zero3"])
STEPS = ("steps=2", "seq_len=16", "batch_size=4", "eval_batches=1", "data=synthetic", "optimizer.lr=0.01")
PARTS = {"lora": {"lora": 2}, "frozen": {"freeze": ("embed_tokens", "mlp")}, "meta": {"freeze": ("mlp",), "meta": True}}


def stored_in_bf16(folder):
    if torch.distributed.get_rank() == 0:
        save_base(folder, "llama", torch.bfloat16)
    torch.distributed.barrier()


def train(folder, settings, half, *overrides):
    torch.manual_seed(0)
    bundle = build_model(ModelSettings("hf", name=str(folder), **settings), half=half)
    frozen = {name for name, weight in bundle.model.named_parameters() if not weight.requires_grad}
    batches = token_batches(3)
    options = {"loss_fn": bundle.loss_fn, "weights": bundle.weights, "sample": batches[0]}
    with optforge.apply_recipe(bundle.model, sgd, recipe_of(*overrides), **options) as run:
        start = run.state_dict()
        losses = [run.step(*share(batch, run)).loss.item() for batch in batches]
        return frozen, start, run.state_dict(), losses


@two.case(PARTS, ["sharding=ddp", "sharding=full", "sharding=zero2", "sharding=zero3", "pipeline=1f1b"])
def frozen_weights_stay_and_the_rest_gets_masters(part, back_end):
    with shared_folder() as folder:
        stored_in_bf16(folder)
        frozen, start, end, losses = train(folder, PARTS[part], True, "precision=bf16", back_end)
        _, wide_start, wide_end, wide_losses = train(folder, PARTS[part], False, "sharding=ddp")
    assert {end[name].dtype for name in frozen} == {torch.bfloat16}
    assert all(torch.equal(end[name].float(), wide_end[name]) for name in frozen)
    trained = [name for name in end if name not in frozen]
    assert {end[name].dtype for name in trained} == {torch.float32}
    ours, theirs = (
        torch.cat([(b[n] - a[n]).flatten() for n in trained]) for a, b in ((start, end), (wide_start, wide_end))
    )
    assert (ours - theirs).norm() < 0.05 * theirs.norm() and losses == pytest.approx(wide_losses, rel=5e-3)


@two.case(["full", "zero3"])
def no_rank_widens_the_whole_model(sharding):

    model, most, place = small_gpt(layers=8).bfloat16(), [0], Placement.place
    whole = sum(weight.numel() for weight in model.parameters())

    def counting(self, tensors):
        place(self, tensors)
        wide = [w for w in model.parameters() if w.dtype == torch.float32 and not hasattr(w, "device_mesh")]
        most[0] = max(most[0], sum(weight.numel() for weight in wide))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Placement, "place", counting)
        with Training(model=lambda: model).start("precision=bf16", f"sharding={sharding}") as run:
            assert {value.dtype for value in run.state_dict().values()} == {torch.float32}
    assert 0 < most[0] < whole / 4


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_frozen_meta_weight_takes_the_dtype_of_its_file(precision):
    stored = {name: weight.detach().bfloat16() for name, weight in small_gpt().named_parameters()}
    with torch.device("meta"):
        model = small_gpt()
    model.h[0].requires_grad_(False)
    with Training(model=lambda: model, options={"weights": stored}).start(f"precision={precision}") as run:
        assert run.step(*token_batches()[0]).loss.isfinite()
        assert model.h[0].mlp.c_fc.weight.dtype == (torch.float32 if precision == "fp32" else torch.bfloat16)
        assert model.h[1].mlp.c_fc.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("base", "overrides", "frozen"),
    [
        ("tied", "precision=bf16", torch.bfloat16),
        ("tied", "precision=fp16", torch.bfloat16),
        ("tied", "precision=fp32", torch.float32),
        ("gpt2", "precision=bf16 model=gpt2", torch.bfloat16),
        pytest.param("experts", "precision=bf16", torch.bfloat16, marks=pytest.mark.thorough),
        pytest.param("bert", "precision=bf16 model.classes=3", torch.bfloat16, marks=pytest.mark.thorough),
        pytest.param("t5", "precision=bf16", torch.bfloat16, marks=pytest.mark.thorough),
    ],
)
def test_a_lora_base_from_the_command_line(tmp_path, base, overrides, frozen, capsys):
    settings = (*STEPS, *save_base(tmp_path / "source", base, torch.bfloat16), "model.lora=2", *overrides.split())
    trained = parse_job(good_job(tmp_path, *settings)["config"])
    context = Context(trained, tmp_path, World(torch.device("cpu"), alone=True), lambda _: None)
    with context.apply(context.build_model(), 1, None) as run:
        weights = run.state_dict()
    assert {value.dtype for name, value in weights.items() if ".base_layer." in name and "lora_" not in name} == {
        frozen
    }
    assert {value.dtype for name, value in weights.items() if "lora_" in name} == {torch.float32}
    assert base == "experts" or "No MFU" not in capsys.readouterr().out  # fake tensors refuse their fp32 matmul
    # In adapters this small, one gradient that Adam takes from rounding noise to a full step moves the rest by 10%.
    assert good_job(tmp_path / "verify", *settings, "task=verify", "optimizer.eps=1e-4")["verify"]["ok"]


@pytest.mark.thorough
def test_experts_train_under_a_mixed_precision(tmp_path):
    settings = (*STEPS, *save_base(tmp_path / "source", "experts", torch.bfloat16))
    half, wide = (good_job(tmp_path / name, *settings, f"precision={name}")["metrics"] for name in ("bf16", "fp32"))
    assert half["losses"] == pytest.approx(wide["losses"], rel=1e-2)


def test_fp32_masters_are_not_rounded_when_they_come_back(tmp_path):
    settings = (*STEPS, *save_base(tmp_path / "source", "llama", torch.bfloat16), "precision=bf16")
    first = final_weights(good_job(tmp_path / "first", *settings))
    assert not torch.equal(first["lm_head.weight"], first["lm_head.weight"].bfloat16().float())
    frozen = (*settings, "model.freeze=[lm_head]", f"save.dir={tmp_path}/saved", "resume=auto")
    good_job(tmp_path, *frozen, f"model.weights={tmp_path}/first")
    assert torch.equal(final_weights(good_job(tmp_path, *frozen, "steps=3"))["lm_head.weight"], first["lm_head.weight"])


def test_an_estimate_counts_a_frozen_base_in_its_stored_dtype(tmp_path):
    peaks = {}
    for dtype in ("float32", "bfloat16"):
        config = transformers.LlamaConfig(num_hidden_layers=2, architectures=["LlamaForCausalLM"], torch_dtype=dtype)
        config.save_pretrained(tmp_path / dtype)
        settings = ("model=hf", f"model.name={tmp_path / dtype}", "model.lora=2", "precision=bf16", "batch_size=1")
        found = good_job(tmp_path, "task=estimate", "hardware=h100", *settings)
        peaks[dtype] = found["metrics"]["peak_memory_bytes"]
    parameters = 2 * 32000 * 4096 + 2 * (4 * 4096**2 + 3 * 4096 * 11008)
    assert 2 * parameters < peaks["bfloat16"] < 2.5 * parameters and peaks["float32"] > 4 * parameters


test_on_two_ranks = two.as_test()
