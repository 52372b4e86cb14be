"""Layouts, float8 and experts on one GPU. scripts/gpu_check runs these."""

import pytest
import torch
import torch.distributed as dist

from optforge.launch.launcher import launch
from optforge.runtime import private
from optforge.runtime.world import World
from tests.cuda.test_cuda import on_gpu
from tests.helpers import adamw, small_gpt
from tests.parallel.sharing_models import training
from tests.techniques.test_experts import FAMILIES, experts

pytestmark = pytest.mark.cuda
LAYOUTS = ["tensor_parallel=2", "context_parallel=2", "context_parallel=2 sharding=full"]


def _matches(layout):
    if not dist.is_initialized():  # NCCL takes only one rank on a GPU
        dist.init_process_group("gloo")
    case = training("llama", adamw, hidden_size=64, head_dim=16)
    case.device = "cuda:0"
    case.check(*layout.split(), "checkpointing=full", clip=0.5, atol=1e-4)
    compiled = case.under(*layout.split(), "precision=bf16", "compile_mode=default")
    assert not compiled.applied["graph_breaks"] and compiled.update_error(case.plain(), case.start_weights()) < 0.2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_on_one_gpu_match_the_plain_loop(layout):
    launch(2, _matches, layout)


def _collectives_run():
    World(torch.device("cuda", 0))
    tensor = torch.randn(1, 8, device="cuda")
    for kind in ("all_gather", "reduce_scatter", "all_to_all", "all_reduce"):
        for function in (private.collective, torch.compile(private.collective, fullgraph=True)):
            assert torch.equal(function(tensor, kind, 1, dist.group.WORLD.group_name), tensor)


def test_the_collectives_of_the_layouts_run_over_nccl():
    launch(1, _collectives_run)


def _float8_learns(overrides):
    case = on_gpu(model=lambda: small_gpt(width=64))
    outcome = case.under("precision=fp8", "precision.min_width=16", *overrides.split())
    assert not outcome.applied["float8"]["emulated"]
    assert outcome.update_error(case.plain(), case.start_weights()) < 0.15


@pytest.mark.parametrize("overrides", ["", "precision.scaling=rowwise", "compile_mode=default", "sharding=full"])
def test_float8(overrides):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 tensor cores")
    launch(1, _float8_learns, overrides)


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_match_the_loop_and_never_wait_in_bf16(family):
    case = experts(family)
    case.device = "cuda"
    case.check(atol=1e-4)
    with case.start("precision=bf16") as run, run.autocast():
        hidden = torch.randn(2, 16, 32, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            run.model.model.layers[0].mlp(hidden)[0].sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not case.under("precision=bf16", "compile_mode=default").applied["graph_breaks"]
