"""What is counted and estimated follows the attention kernels that CUDA picks."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optforge
from optforge.estimate.estimator import Estimator
from optforge.estimate.workload import Workload
from optforge.recipe.options.option import Machine
from optforge.tracing.layers import Skeleton
from optforge.training.model_options import ModelOptions


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))

    def forward(self, x):
        query = x.to(self.scale.dtype) * self.scale
        return F.scaled_dot_product_attention(query, query[:, :2], query[:, :2], is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["flash", "cudnn"])
def test_a_pipeline_counts_the_flops_of_grouped_queries(capability):
    skeleton = Skeleton(nn.Sequential(Grouped()), {}, Machine(True, capability))
    trace = skeleton.trace(["0"], torch.ones(3, 8, 16, 64), contextlib.nullcontext())
    assert trace.calls[0].flops == 4 * 3 * 8 * 16 * 16 * 64


@pytest.mark.parametrize(
    ("gpu", "attention", "kernel"),
    [
        ("a100", "auto", "flash"),
        ("h100", "auto", "cudnn"),
        ("b200", "auto", "cudnn"),
        ("h100", "efficient", "efficient"),
    ],
)
def test_an_estimate_takes_the_kernel_that_the_gpu_would(gpu, attention, kernel):
    def step_ms(name):
        return estimator.estimate(optforge.load_recipe("precision=bf16_true", f"attention={name}"), 1).step_time_ms

    options = ModelOptions(lambda output, _: output.float().mean())
    work = Workload(
        Grouped, lambda count: (torch.zeros(count, 8, 4096, 64), torch.zeros(count)), 4, torch.optim.SGD, options
    )
    estimator = Estimator(work, gpu, "learned")
    assert step_ms(attention) == step_ms(kernel)
    assert gpu == "a100" or step_ms("flash") != step_ms(kernel)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="its memory-efficient attention takes no grouped queries")
def test_grouped_queries_on_a_t4_do_not_hold_the_scores():
    class InHalf(Grouped):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(64, dtype=torch.float16))

    batch = torch.zeros(1, 8, 4096, 64), torch.zeros(1)
    work = Workload(InHalf, lambda _: batch, 1, torch.optim.SGD, ModelOptions(lambda output, _: output.float().mean()))
    estimate = Estimator(work, "t4", "roofline").estimate(optforge.load_recipe("precision=fp16_true"), 1)
    assert estimate.peak_active_bytes < 8 * 4096 * 4096 * 2
