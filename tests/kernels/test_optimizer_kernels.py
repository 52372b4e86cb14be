"""The kernels of adamw_8bit and of AdamW with stochastic rounding."""

import pytest
import torch
from torch import nn

import optforge
from optforge.kernels.checked import failed_kernels
from optforge.optim.stochastic_rounding import WidenedStep
from tests.simulated_gpu import observing

SETTINGS = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.5}


def eight_bit(weights):
    return optforge.AdamW8bit(weights, **SETTINGS)


def stochastic(weights):
    optimizer = torch.optim.AdamW(weights, **SETTINGS, fused=True)
    steps = iter(range(10**6))
    optimizer.register_step_pre_hook(WidenedStep(lambda: next(steps)))
    return optimizer


def weights_on(device, dtype):
    """A scalar, a matrix that is longer than one program's share, and a convolution's with its channels last."""
    torch.manual_seed(0)
    values = torch.randn(()), torch.randn(50, 61), torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    return [nn.Parameter(each.bfloat16().to(device, dtype)) for each in values]


def give_gradients(weights, step):
    generator = torch.Generator().manual_seed(step)
    for weight in weights:
        values = torch.randn(weight.shape, generator=generator).bfloat16()
        weight.grad = torch.empty_like(weight).copy_(values * (values.abs() > 0.1))


def moved(make, device, dtype, steps=4):
    weights = weights_on(device, dtype)
    optimizer = make(weights)
    for step in range(steps):
        give_gradients(weights, step)
        optimizer.step()
    before = weights_on("cpu", torch.float32)
    return torch.cat([(new.detach().cpu() - old.detach()).flatten() for new, old in zip(weights, before, strict=True)])


def test_stochastic_adamw_is_adamw_with_unbiased_noise():
    exact = moved(lambda weights: torch.optim.AdamW(weights, **SETTINGS), "cpu", torch.float32)
    error = moved(stochastic, "cpu", torch.bfloat16) - exact
    assert error.norm() < 0.05 * exact.norm()
    assert (error * exact.sign()).mean().abs() < 3 * error.std() / len(error) ** 0.5


@pytest.mark.cuda
@pytest.mark.parametrize(("make", "dtype"), [(eight_bit, torch.float32), (stochastic, torch.bfloat16)])
def test_a_gpu_takes_the_steps_of_a_cpu(make, dtype):
    expected = moved(make, "cpu", dtype)
    assert (moved(make, "cuda", dtype) - expected).norm() < 5e-3 * expected.norm()  # a rare value rounds the other way
    assert failed_kernels(torch.device("cuda", 0)) == {}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_8_bits_divide_the_gradients_by_their_scale(device):
    found = []
    for scale in (1.0, 1024.0):
        weights = weights_on(device, torch.float32)
        give_gradients(weights, 0)
        optimizer = eight_bit(weights)
        optimizer.grad_scale = torch.tensor(scale, device=device)
        for weight in weights:
            weight.grad *= scale
        optimizer.step()
        found.append((weights, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.cuda
@pytest.mark.simulated_only
@pytest.mark.parametrize(("make", "others"), [(eight_bit, 0), (stochastic, 1)])
def test_one_launch_for_each_weight_and_no_memory(make, others):
    weights = weights_on("cuda", torch.bfloat16)
    optimizer = make(weights)
    give_gradients(weights, 0)
    optimizer.step()
    give_gradients(weights, 1)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with observing() as calls:
        optimizer.step()
    assert [call.is_triton for call in calls] == [False] * others + [True] * len(weights)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
