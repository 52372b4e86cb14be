"""The tracer, the weightless copy and the table of costs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optforge
from optforge import RecipeError
from optforge.tracing.flops import training_flops
from optforge.tracing.weightless import lacks_values, weightless_copy
from tests.helpers import recipe_of


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(512, 512)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def estimate(function, *overrides, hardware="h100"):
    batch, recipe = (torch.ones(512, 512), torch.ones(512, 512)), recipe_of(*overrides)
    options = {"optimizer": torch.optim.SGD, "loss_fn": F.mse_loss, "hardware": hardware, "mode": "roofline"}
    return optforge.estimate(lambda: Calling(function), lambda: batch, recipe, **options)


def what_torch_does():
    x = torch.ones(1, 2, 4, 8, requires_grad=True)
    with torch.autocast("cpu"):
        dtypes = x.bfloat16().exp().dtype, x.bfloat16().sum().dtype
    nodes = [y.grad_fn.name() for y in (F.dropout(x), F.scaled_dot_product_attention(x, x, x))]
    kernels = [torch._C._dispatch_dump(f"aten::{name}").count("\nCPU") for name in ("mm", "gelu")]
    return dtypes, nodes, kernels, torch.Tensor.tolist, F.scaled_dot_product_attention


@pytest.mark.parametrize(("hardware", "attention"), [("h100", "efficient"), ("local", "math")])
def test_another_thread_meets_the_usual_torch(hardware, attention):
    seen = []
    with ThreadPoolExecutor(1) as other:

        def ask_other_thread(x):
            seen.append(other.submit(what_torch_does).result())
            return x

        estimate(ask_other_thread, "precision=bf16", f"attention={attention}", hardware=hardware)
    assert seen == [what_torch_does()]


@pytest.mark.parametrize("read", [torch.Tensor.tolist, lambda x: x.detach().numpy()])
def test_reading_memory_that_has_no_values_is_refused(read):
    with pytest.raises(RecipeError, match=r"test_tracer.py:\d+ needs values"):
        estimate(lambda x: (read(x), x)[1])


def test_an_operator_of_unknown_cost_is_named():
    assert not estimate(lambda x: x.softmax(-1).cumsum(0)).notes
    assert "No cost is known for aten.linalg_inv_ex" in estimate(torch.linalg.inv).notes[0]


def test_a_weightless_copy_keeps_ties_and_buffers_and_leaves_the_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    copy = weightless_copy(model, "", {id(model[0].weight): torch.bfloat16})
    assert copy[2].weight is copy[0].weight and copy[0].weight.dtype == torch.bfloat16
    assert all(map(lacks_values, copy.parameters())) and not any(map(lacks_values, model.parameters()))
    assert copy[1].running_var.tolist() == [1] * 4 and copy[1].running_var is not model[1].running_var


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_flops_are_counted_without_touching_the_model():
    model = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.utils.weight_norm(nn.Linear(8, 16)))
    flops = training_flops(model, torch.zeros(5, dtype=torch.int64), torch.ones(5, 16), F.mse_loss)
    assert flops == 6 * 5 * 8 * 16 and all(weight.grad is None for weight in model.parameters())
