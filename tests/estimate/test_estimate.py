"""Estimates, against real steps on this CPU and against published runs on GPUs."""

import csv
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import yaml
from benchmarks import published_runs
from torch import nn
from torch.nn import functional as F

import optforge
from optforge import RecipeError
from optforge.estimate.estimator import Estimator
from optforge.estimate.size_search import largest_fitting
from optforge.estimate.workload import Workload
from optforge.plan.measure import measure
from optforge.recipe.hardware import hardware_table
from optforge.tracing import cuda_autocast
from optforge.tracing.allocator import CachingAllocator
from optforge.training.model_options import ModelOptions
from tests.helpers import ROOT, SMALL, job, main, recipe_of, small_gpt, token_loss

MIB = 2**20


def workload(batch=8, length=64, **sizes):
    sizes = {"vocab_size": 512, "context": length, "layers": 4, "width": 128, "heads": 2, **sizes}

    def make_batch():
        return torch.randint(512, (batch, length)), torch.randint(512, (batch, length))

    return Workload.of(lambda: small_gpt(**sizes), make_batch, torch.optim.AdamW, ModelOptions(token_loss))


SMALL_GPT = workload()
LARGE_GPT = workload(64, 2048, width=4096, heads=32, layers=8)  # 6 GiB of weights


def on_gpu(*overrides, ranks=1, work=LARGE_GPT, hardware="h100", mode="learned"):
    return Estimator(work, hardware, mode).estimate(recipe_of(*overrides), ranks)


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        ("fusion=none", 1),
        ("precision=bf16 checkpointing=selective micro_batch=3", 1),
        pytest.param("sharding=ddp", 2, marks=pytest.mark.thorough),
        pytest.param("sharding=full", 2, marks=pytest.mark.thorough),
        ("precision=bf16 sharding=full", 2),
        pytest.param("pipeline=1f1b", 2, marks=pytest.mark.thorough),
    ],
)
def test_the_peak_is_that_of_a_real_step(overrides, ranks, monkeypatch):
    monkeypatch.setitem(measure.__globals__, "_TIMED_MS", 0)
    recipe = recipe_of(*overrides.split())
    found = Estimator(SMALL_GPT, "local", "roofline").estimate(recipe, ranks)
    # On a busy machine, gloo's thread may free a finished collective's buffer late, which can only raise a peak.
    for _ in range(3):
        real = measure(SMALL_GPT, recipe, ranks, torch.device("cpu"))
        if real.peak_active_bytes <= 1.03 * found.peak_active_bytes:
            break
    assert found.peak_active_bytes == pytest.approx(real.peak_active_bytes, rel=0.03)
    assert sum(found.breakdown.values()) == found.peak_active_bytes


def test_offloaded_zero3_counts_activations_and_buffers():
    """DeepSpeed's own estimate for this was 40 times too low."""
    recipe = recipe_of("sharding=zero3_offload")
    real = measure(SMALL_GPT, recipe, 2, torch.device("cpu"))
    found = Estimator(SMALL_GPT, "local", "roofline").estimate(recipe, 2)
    assert found.peak_active_bytes == pytest.approx(real.peak_active_bytes, rel=0.15)
    short, long = (on_gpu("sharding=zero3_offload", ranks=2, work=workload(8, n)) for n in (64, 256))
    assert long.breakdown["activations"] > 3 * short.breakdown["activations"] > 0
    assert short.host_bytes > 0 == short.breakdown["optimizer_state"]
    assert "DeepSpeed" in short.notes[-1]


# Measured on H100s and A100s; see docs/estimate.md. None of these models depends on the version of transformers.
_RUN = {"suite": "mre", "gpu": "H100-SXM-80GB", "n_gpus": "1", "seq_len": "", "compile": "false", "ac": "none"}
_MPT = _RUN | {"suite": "foundry", "gpu": "A100-SXM-40GB", "variant": "PURE", "seq_len": "2048"}


@pytest.mark.parametrize(
    ("run", "figures"),
    [
        ({"model": "vit-h14-224", "global_batch": 64, "precision": "amp_fp16"}, (219.03, 33917014528, 35215376384)),
        (
            {"model": "vit-h14-224", "global_batch": 128, "precision": "fp16", "ac": "block"},
            (395.18, 8395075072, 9326034944),
        ),
        (_MPT | {"model": "mpt-13b", "n_gpus": 16, "micro_batch": 10, "global_batch": 160, "ac": "block"}, (10272.1,)),
    ],
)
def test_published_runs(run, figures):
    run = _RUN | run
    work, recipe = published_runs.rebuilt(run)
    estimator = Estimator(work, published_runs.GPUS[run["gpu"]], "learned")
    found = estimator.of_step(published_runs.step_of(run, estimator, recipe))
    ours = found.step_time_ms, found.peak_active_bytes, found.peak_reserved_bytes
    for own, real, tolerance in zip(ours, figures, (0.12, 0.002, 0.02), strict=False):
        assert own == pytest.approx(real, rel=tolerance)
    assert found.verdict != "does not fit"


def test_each_technique_shows():
    base = ("precision=bf16", "micro_batch=2")
    ddp, full, offload = (on_gpu(*base, f"sharding={name}", ranks=8) for name in ("ddp", "full", "offload"))
    assert full.breakdown["optimizer_state"] == pytest.approx(ddp.breakdown["optimizer_state"] / 8, rel=0.01)
    assert offload.host_bytes > full.breakdown["optimizer_state"] and offload.step_time_ms > full.step_time_ms
    plain = on_gpu(*base)
    compiled, checkpointed = on_gpu(*base, "compile_mode=default"), on_gpu(*base, "checkpointing=full")
    assert compiled.time_breakdown_ms["memory"] < 0.9 * plain.time_breakdown_ms["memory"]
    assert [note[:12] for note in plain.notes] == ["Likely error"]
    assert compiled.likely_error["memory"] > plain.likely_error["memory"] > 0
    assert checkpointed.peak_active_bytes < plain.peak_active_bytes and checkpointed.mfu < 0.85 * plain.mfu
    flops_a_token = 8 * (72 * 4096**2 + 12 * 4096 * 2048) + 6 * 4096 * 512  # by hand: the blocks and the head
    at_peak = hardware_table()["h100"].flops("half") / flops_a_token
    assert plain.bound == "compute" and 0.35 * at_peak < plain.tokens_per_s < 0.75 * at_peak
    assert plain.mfu == pytest.approx(plain.tokens_per_s / at_peak, rel=1e-3)
    assert on_gpu("micro_batch=2").step_time_ms > 5 * plain.step_time_ms
    assert 0.01 < abs(on_gpu(*base, mode="roofline").step_time_ms / plain.step_time_ms - 1) < 0.3


def test_an_uneven_batch_is_estimated_for_the_fullest_rank():
    uneven, even = (on_gpu("sharding=full", ranks=8, work=workload(batch)) for batch in (4, 8))
    assert (uneven.peak_active_bytes, uneven.step_time_ms) == (even.peak_active_bytes, even.step_time_ms)
    assert "batch_size=8, or 32 for 4 on each rank" in uneven.notes[0] and uneven.notes[1:] == even.notes


def test_graphs_remove_the_time_of_the_host():
    eager, captured = (on_gpu(f"cuda_graphs={name}", work=SMALL_GPT) for name in ("none", "step"))
    assert eager.bound == "host" and captured.time_breakdown_ms["host"] == 0
    assert captured.step_time_ms < 0.6 * eager.step_time_ms


def test_collectives_are_slower_across_nodes():
    def network_ms(**changes):
        gpu = replace(hardware_table()["h100"], **changes)
        found = on_gpu("precision=bf16", "micro_batch=2", "sharding=full", ranks=8, hardware=gpu)
        return found.time_breakdown_ms["network"]

    assert network_ms(gpus_per_node=1) > 5 * network_ms() > 0


def test_a_pipeline_has_a_bubble_and_stages_of_their_own():
    found = {
        name: on_gpu("precision=bf16", "micro_batch=2", f"pipeline={name}", "pipeline.stages=4", ranks=4)
        for name in ("gpipe", "1f1b", "interleaved")
    }
    bubbles = {name: each.time_breakdown_ms["bubble"] / each.step_time_ms for name, each in found.items()}
    assert bubbles["1f1b"] == pytest.approx(3 / 35, abs=0.02) and bubbles["interleaved"] < bubbles["1f1b"]
    first, *_, last = found["1f1b"].ranks
    assert last.peak_active_bytes < first.peak_active_bytes < found["gpipe"].peak_active_bytes


def test_the_verdict_counts_the_context():
    found = on_gpu(work=SMALL_GPT)

    def verdict(nbytes):
        return on_gpu(work=SMALL_GPT, hardware=replace(hardware_table()["h100"], memory_gb=nbytes / 2**30)).verdict

    needed = found.peak_reserved_bytes + found.context_bytes
    assert [verdict(n) for n in (1.2 * needed, 1.01 * needed, 2 * found.peak_reserved_bytes)] == [
        *("fits", "tight", "does not fit")
    ]


def test_the_allocator_rounds_splits_reuses_and_flushes():
    allocator = CachingAllocator(capacity=45 * MIB)
    small = allocator.take(1)
    assert (allocator.active, allocator.reserved) == (512, 2 * MIB)
    first, second = allocator.take(5 * MIB), allocator.take(6 * MIB)
    assert allocator.reserved == 22 * MIB
    for block in (first, second):
        allocator.give(block)
    allocator.give(allocator.take(19 * MIB))
    assert allocator.reserved == 22 * MIB
    allocator.take(31 * MIB)
    assert (allocator.reserved, allocator.flushes, small.in_use) == (34 * MIB, 1, True)


NOT_IMITATED = r"^_|^convolution$|[dD]imname|(frobenius|nuclear|matrix)_norm|chain_matmul|vdot"  # internal, or rare


def test_the_autocast_lists_are_those_of_torch():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for macro, ours in {
        "LOWER_PRECISION_FP": cuda_autocast.TO_HALF,
        "FP32": cuda_autocast.TO_FP32,
        "FP32_SET_OPT_DTYPE": cuda_autocast.SUMMED_IN_FP32,
        "PROMOTE": cuda_autocast.TO_WIDEST,
    }.items():
        body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        theirs = {name.replace(", ", ".") for name in re.findall(r"_\((.*?)\)", body)}
        assert set(ours) - theirs <= ({"rms_norm"} if torch.__version__ < "2.14" else set())  # a later addition
        missing = {name for name in theirs - set(ours) if not has_cpu_autocast(name)}
        assert [name for name in missing if not re.search(NOT_IMITATED, name)] == []


def has_cpu_autocast(name):
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCPU")


class Branching(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.first, self.second, self.how = nn.Linear(512, 512), nn.Linear(512, 512), how

    def forward(self, x):
        x = self.first(x)
        if self.how == "test":
            return self.second(x) if x.sum() > 0 else x
        return self.second(x[x[:, 0] > 0]).sum(0).expand_as(x)


def estimate_of(make_model, **options):
    def make_batch():
        return torch.ones(4, 512), torch.ones(4, 512)

    options = {"optimizer": torch.optim.SGD, "loss_fn": F.mse_loss, "hardware": "a100", **options}
    return optforge.estimate(make_model, make_batch, optforge.Recipe(), **options)


def test_values_give_an_assumption_or_an_error():
    assert re.search(r"test_estimate.py:\d+ tests a value.*True", estimate_of(lambda: Branching("test")).notes[0])
    with pytest.raises(RecipeError, match=r"index.* at .*test_estimate.py:\d+ needs values"):
        estimate_of(lambda: Branching("select"))


def test_a_model_that_exists_and_the_random_state_are_left_alone():
    model = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Dropout())
    before, state = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    estimate_of(lambda: model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state()) and model[0].weight.grad is None


def test_a_gpu_of_ones_own(tmp_path):
    own = asdict(hardware_table()["a100"]) | {"name": "mine", "capability": [8, 0], "memory_gb": 20}
    file = tmp_path / "my café/hardware/mine.yaml"
    file.parent.mkdir(parents=True)
    file.write_text(yaml.safe_dump(own))
    done = main(tmp_path, "--config-dir", "my café", "task=estimate", "hardware=mine", *SMALL)
    assert done.results["estimate"]["hardware"] == "mine"
    found = estimate_of(lambda: nn.Linear(512, 512), hardware=file)
    assert found.capacity_bytes == 20 * 2**30 and "no timings of this GPU" in found.notes[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hardware=t4 precision=bf16", "no bf16"),
        ("hardware=h100 estimate.mode=measured", "hardware=local"),
        ("hardware=h100 estimate.check=true", "hardware=local"),
        ("hardware=h100 task=train", "is for task=estimate"),
        ("hardware=h100 hardware.memory_gb=-1", "hardware.memory_gb must be"),
        ("sharding=full ranks=3 estimate.check=true", "cannot be split evenly"),
    ],
)
def test_refusals(tmp_path, overrides, message):
    results = job(tmp_path, "task=estimate", *SMALL, *overrides.split())
    assert results["status"] == "refused" and message in results["reason"]


def test_the_command_with_a_check(tmp_path):
    done = main(tmp_path, "task=estimate", "estimate.check=true", *SMALL)
    found = done.results["estimate"]
    assert found["mode"] == "measured" and "estimated" in done.output and next(tmp_path.rglob("memory.png"))
    assert found["peak_active_bytes"] == pytest.approx(found["measured"]["peak_active_bytes"], rel=0.05)


@pytest.mark.thorough
def test_cases_go_into_one_csv(tmp_path):
    cases = "estimate.cases=['precision=bf16','hardware=t4 precision=bf16','batch_size=4096']"
    main(tmp_path, "task=estimate", "hardware=h100", cases, *SMALL)
    small, refused, large = csv.DictReader(next(tmp_path.rglob("estimates.csv")).read_text().splitlines())
    assert refused["status"] == "refused" and int(large["peak_active_bytes"]) > int(small["peak_active_bytes"])


def test_the_grid_is_the_published_one():
    grid = ROOT.parent / "shared/data/gpu/grid.csv"
    if not grid.exists():
        pytest.skip("../shared/data/gpu is absent")
    cases = yaml.safe_load((ROOT / "conf/sweep/grid.yaml").read_text())["estimate"]["cases"]
    for case, row in zip(cases, csv.DictReader(grid.read_text().splitlines()), strict=True):
        own = dict(text.split("=") for text in case.split())
        assert (own.get("checkpointing") == "full") == (row.pop("checkpointed") == "true")
        assert all(own.get(key, "") == value for key, value in row.items())


@pytest.mark.parametrize("excess", [lambda n: n - 37.5, lambda n: max(-3, 10 * (n - 900)), lambda n: 1, lambda n: -1])
def test_the_largest_fitting_size_is_that_of_brute_force(excess):
    tried = []
    found = largest_fitting(lambda n: tried.append(n) or excess(n), 8, 1000)
    assert found == max((n for n in range(1, 1001) if excess(n) <= 0), default=0) and len(tried) < 25


def test_a_dip_in_memory_does_not_send_the_search_far_off():
    """The allocator may reserve less for a size than for the one before it."""
    excesses = {6: -1.4, 7: -1.9}
    tried = []
    assert largest_fitting(lambda n: tried.append(n) or excesses.get(n, 0.5 * n - 5.2), 6, 4096, slope=1) == 10
    assert max(tried) < 20
