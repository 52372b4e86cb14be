"""Tensor and context parallelism, their collectives, float8 and experts, on GPUs."""

import pytest
import torch
import torch.distributed as dist

from optforge.runtime import private_distributed
from tests.cuda.test_cuda import on_gpu
from tests.helpers import OnRanks, adamw, never_waiting, ranks, small_gpt
from tests.parallel.parallel_models import training
from tests.techniques.test_experts import FAMILIES, experts

pytestmark = pytest.mark.cuda
LAYOUTS = ["tensor_parallel=2", "context_parallel=2", "context_parallel=2 sharding=full"]
two = OnRanks(2, "cuda")


@two.case(LAYOUTS, thorough=lambda _: True)  # test_cuda_options.py has them in CI
def matches_the_plain_loop_and_compiles_whole(layout):
    case = training("llama", adamw, hidden_size=64, head_dim=16)
    case.device = "cuda"
    case.check(*layout.split(), "checkpointing=full", clip=0.5, atol=1e-4)
    compiled = case.under(*layout.split(), "precision=bf16", "compile_mode=default")
    assert not compiled.applied["graph_breaks"]
    assert compiled.update_error(case.plain(), case.start_weights()) < 0.2


@two.case(["eager", "compiled"], thorough=lambda how: how == "compiled")
def the_collectives_of_the_layouts_run_over_nccl(how):
    collective = (
        private_distributed.collective
        if how == "eager"
        else torch.compile(private_distributed.collective, fullgraph=True)
    )
    rank = dist.get_rank()
    rows = torch.arange(4.0, device="cuda").view(2, 2, 1)  # by rank
    expected = {
        "all_gather": rows.flatten(0, 1),
        "reduce_scatter": rows.sum(0)[rank, None],
        "all_to_all": rows[:, rank],
        "all_reduce": rows.sum(0),
    }
    for kind, result in expected.items():
        assert torch.equal(collective(rows[rank], kind, ranks(), dist.group.WORLD.group_name), result)


test_on_two_gpus = pytest.mark.usefixtures("two_gpus")(two.as_test())


@pytest.mark.gpus("rtx4090", "h100")
def test_float8_runs_on_tensor_cores():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 tensor cores")
    case = on_gpu(model=lambda: small_gpt(width=64))
    outcome = case.under("precision=fp8", "precision.min_width=16")
    assert not outcome.applied["float8"]["emulated"]
    assert outcome.update_error(case.plain(), case.start_weights()) < 0.15


@pytest.mark.thorough  # test_cuda_experts.py has one family in CI
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_experts_matches_the_loop_and_never_waits_in_bf16(family):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs torch's grouped matmul kernel")
    case = experts(family)
    case.device = "cuda"
    case.check(atol=1e-4)
    with case.start("precision=bf16") as run, run.autocast():
        layer = run.model.model.layers[0].mlp
        hidden = torch.randn(2, 16, 32, device="cuda")
        layer(hidden)[0].sum().backward()  # a kernel is checked on its first use, which does wait
        with never_waiting():
            layer(hidden)[0].sum().backward()
    assert not case.under("precision=bf16", "compile_mode=default").applied["graph_breaks"]
