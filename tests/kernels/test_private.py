"""The private torch APIs of kernels/private.py. test_functions.py holds the fused RMSNorm, on a GPU."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from optforge.kernels import private


def test_outside_the_step():
    state = torch.get_rng_state()
    counter = FlopCounterMode(display=False)
    with counter, torch.autocast("cpu"), torch.device("meta"), private.outside_the_step():
        matrix = torch.randn(4, 4, requires_grad=True)
        product = matrix @ matrix
    assert (product.dtype, product.is_cpu, product.requires_grad) == (torch.float32, True, False)
    assert counter.get_total_flops() == 0 and torch.equal(torch.get_rng_state(), state)


def test_in_function_transform():
    seen = [private.in_function_transform()]
    torch.func.grad(lambda x: seen.append(private.in_function_transform()) or x.sum())(torch.ones(2))
    assert seen == [False, True]


def test_keeps_graph():
    seen = []
    doubled = 2 * torch.ones((), requires_grad=True)
    doubled.register_hook(lambda _: seen.append(private.keeps_graph()))
    doubled.backward(retain_graph=True)
    doubled.backward()
    assert seen == [True, False]


def test_each_checkpoint_has_hooks_of_its_own():
    seen = []

    def note(x, depth):
        seen.extend([private.saved_tensor_hooks(), private.saved_tensor_hooks()])
        return checkpoint(note, x, depth - 1, use_reentrant=False) if depth else x.sin()

    note(torch.ones(2, requires_grad=True), 2)
    assert seen[0::2] == seen[1::2] and len(set(seen)) == 3


def test_has_hooks():
    layer = nn.Linear(2, 2)
    for register in (
        layer.register_forward_hook,
        layer.register_forward_pre_hook,
        layer.register_full_backward_hook,
        layer.register_full_backward_pre_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        assert not private.has_hooks(layer)
        with register(print):
            assert private.has_hooks(layer)


def test_copy_with_leaves_the_original_alone():
    layer = nn.Linear(2, 2, bias=False)
    layer.register_forward_hook(lambda _, __, output: output + 1)
    weight = layer.weight
    assert private.copy_with(layer, {"weight": torch.zeros(2, 2)})(torch.ones(2)).tolist() == [0, 0]
    assert layer.weight is weight and private.has_hooks(layer)


def test_increment_each():
    counters = [torch.zeros(()), torch.ones(())]
    private.increment_each_(counters)
    assert counters == [1, 2]
