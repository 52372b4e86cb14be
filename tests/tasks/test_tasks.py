"""train, evaluate and bench, in this process."""

import json
import math

import pytest
import torch

from optforge.jobs.context import Context
from optforge.models.lstm import LstmLanguageModel
from optforge.tracing.flops import training_flops
from tests.helpers import ROOT, WIKITEXT, good_job, job, needs_wikitext, small_gpt, token_batches, token_loss

SMALL = ("seq_len=16", "batch_size=8", "model.layers=2", "model.width=32", "eval_batches=2")


@pytest.mark.parametrize(
    "overrides",
    [
        "model=tiny_gpt data=synthetic optimizer.lr=0.01",
        "model=encoder optimizer=adam optimizer.lr=0.01",
        "model=lstm precision=fp16",
        "precision=fp16_true schedule=constant",
        "precision=bf16_true model.freeze=[wpe,h.0]",
        "optimizer=sgd optimizer.lr=0.3 optimizer.momentum=0.9 clip_norm=1",
        "optimizer=custom optimizer._target_=torch.optim.RMSprop +optimizer.alpha=0.9",
    ],
)
def test_the_loss_falls(tmp_path, overrides):
    metrics = good_job(tmp_path, *SMALL, "steps=40", *overrides.split())["metrics"]
    assert metrics["val_loss"] < 0.95 * metrics["losses"][0]
    assert metrics["mfu"] > 0 and set(metrics["spread"]) >= {"step_time_ms", "tokens_per_s"}
    assert ("loss_scale" in metrics) == ("skipped_steps" in metrics) == overrides.endswith("fp16")


def test_epochs_set_the_steps(tmp_path):
    results = good_job(tmp_path, *SMALL, "data=synthetic", "data.samples=10", "epochs=2")
    assert len(results["metrics"]["losses"]) == 3


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules_and_weight_decay(tmp_path, monkeypatch, schedule, factors):
    rates, decayed, make = [], set(), Context.make_optimizer

    def spying(self, parameters):
        optimizer = make(self, parameters)
        optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
        decayed.update(
            (weight.ndim, group["weight_decay"]) for group in optimizer.param_groups for weight in group["params"]
        )
        return optimizer

    monkeypatch.setattr(Context, "make_optimizer", spying)
    good_job(
        tmp_path,
        *SMALL,
        "steps=6",
        f"schedule={schedule}",
        "schedule.warmup=2",
        "optimizer.lr=0.01",
        "optimizer.weight_decay=0.3",
    )
    assert rates == pytest.approx([0.01 * factor for factor in factors], rel=1e-3)
    assert decayed == {(2, 0.3), (1, 0.0)}


def test_counting_flops_leaves_a_repeated_module_its_weights():
    layer = torch.nn.Linear(4, 4)
    weight, batch = layer.weight, torch.ones(2, 4)
    flops = training_flops(torch.nn.Sequential(layer, layer), batch, batch, torch.nn.MSELoss())
    assert flops == 5 * 2 * batch.shape[0] * weight.numel()  # the input needs no gradient
    assert layer.weight is weight and weight.grad is None


def test_flops_are_counted_for_attention_and_lstm():
    batch, (tokens, length, width) = token_batches(1)[0], (8 * 12, 12, 18)
    assert training_flops(small_gpt(), *batch, token_loss) == 6 * tokens * (
        3 * (12 * width**2 + 2 * length * width) + 67 * width
    )
    lstm = training_flops(LstmLanguageModel(67, 1, width, 0.0), *batch, token_loss)
    assert lstm == pytest.approx(6 * tokens * (8 * width**2 + 67 * width), rel=0.02)


@needs_wikitext
@pytest.mark.thorough
def test_pretrained_gpt2_has_the_reference_loss(tmp_path):
    data = ("data=text", f"data.val_path={WIKITEXT / 'test.txt'}", "seq_len=1024", "batch_size=1", "eval_batches=8")
    assert good_job(tmp_path, "task=evaluate", "model=gpt2", *data)["metrics"]["val_loss"] == pytest.approx(
        3.27796, abs=1e-3
    )


def test_pretrained_gpt2_has_the_loss_that_transformers_gives(tmp_path):
    """This needs no data from outside the checkout, so it runs wherever the test above is skipped."""
    from transformers import AutoTokenizer, GPT2LMHeadModel

    tokens = AutoTokenizer.from_pretrained("openai-community/gpt2")((ROOT / "LICENSE").read_text()).input_ids
    window = torch.tensor([tokens[:129]])
    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")(window, labels=window).loss.item()

    data = ("data=text", f"data.val_path={ROOT / 'LICENSE'}", "seq_len=128", "batch_size=1", "eval_batches=1")
    found = good_job(tmp_path, "task=evaluate", "model=gpt2", *data)["metrics"]["val_loss"]
    assert found == pytest.approx(expected, abs=1e-4)


def test_our_gpt2_loads_a_folder_and_equals_transformers(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    from optforge.models.gpt2 import load_gpt2

    theirs = GPT2LMHeadModel(GPT2Config(vocab_size=67, n_positions=16, n_embd=8, n_layer=2, n_head=2)).eval()
    theirs.save_pretrained(tmp_path, max_shard_size="4KB")
    ours, inputs = load_gpt2(str(tmp_path)), token_batches()[0][0]
    torch.testing.assert_close(ours(inputs), theirs(inputs).logits)
    assert ours.lm_head.weight is ours.wte.weight


def test_bench_reports_every_figure_with_its_spread(tmp_path, capsys):
    sizes = ("bench.train_batches=[2,4]", "bench.decode_batches=[1,3]", "bench.new_tokens=12", "bench.accumulation=2")
    metrics = good_job(tmp_path, "task=bench", *SMALL, *sizes, "profile=true")["metrics"]
    for key, batches in {
        "train_tokens_per_s": "24",
        "train_mfu": "24",
        "decode_tokens_per_s": "13",
        "decode_gb_per_s": "13",
    }.items():
        assert list(metrics[key]) == list(metrics["spread"][key]) == list(batches)
    assert metrics["train_tokens_per_s"]["4"] == pytest.approx(4 * 2 * 16 * 1e3 / metrics["train_step_time_ms"]["4"])
    assert metrics["decode_gb_per_s"]["1"] == pytest.approx(
        metrics["decode_tokens_per_s"]["1"] * metrics["parameters"] * 4 / 1e9
    )
    assert metrics["val_loss"] == pytest.approx(math.log(256), rel=0.1)
    assert min(metrics[key] for key in ("forward_latency_ms", "peak_memory_bytes", "warmup_s")) > 0
    assert "top operators" in capsys.readouterr().out


def test_bench_of_a_model_that_does_not_decode(tmp_path):
    metrics = good_job(tmp_path, "task=bench", "model=encoder", *SMALL)["metrics"]
    assert metrics["forward_latency_ms"] > 0 and "decode_tokens_per_s" not in metrics


def test_profile_writes_a_trace(tmp_path, capsys):
    good_job(tmp_path, *SMALL, "steps=5", "profile=true")
    assert any(
        event["name"] == "aten::addmm"
        for event in json.loads((tmp_path / "trace_rank0.json").read_text())["traceEvents"]
    )
    assert "aten::" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ("precision=tf32", "refused", "Ampere"),
        ("cuda_graphs=step", "refused", "cuda_graphs=none"),
        ("device=cuda", "refused", "device=cpu"),
        ("seq_len=2048", "refused", "context of 1024"),
        ("model=encoder data=builtin", "refused", "data=synthetic"),
        ("model=gpt2 model.name=./absent", "refused", "not a folder"),
        ("model.freeze=[wtee]", "refused", "Did you mean 'wte'"),
        ("model=custom model._target_=absent.Model", "refused", "cannot be imported"),
        ("model=custom model._target_=torch.nn.Linear", "refused", "+model.NAME=VALUE"),
        ("model.vocab_size=100000000000000", "out_of_memory", "micro_batch"),
    ],
)
def test_a_job_that_cannot_run_still_writes_its_results(tmp_path, overrides, status, message):
    results = job(tmp_path, *overrides.split())
    assert results["status"] == status and message in results["reason"]
