"""Each fused function gives the values and gradients of its formula in plain torch, on the CPU and on a GPU."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from optforge.kernels import lora
from optforge.kernels.checked import failed_kernels
from optforge.kernels.cross_entropy import cross_entropy_
from optforge.kernels.dequantize import dequantize
from optforge.kernels.formats import ADJACENT, HALVES, NF4_LEVELS, SHARED
from optforge.kernels.gated import gated_activation
from optforge.kernels.norm import rms_norm
from optforge.kernels.rotary import RotaryForm, rotate
from optforge.kernels.wide_product import add_product_

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
ALLOWED = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}
pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _seeded_and_never_the_reference_on_a_gpu(device):
    torch.manual_seed(0)
    yield
    assert failed_kernels(torch.device(device, 0)) == {}


def assert_follows(fused, formula, operands, device):
    """The formula runs on the CPU in float64. Gradients are taken twice from one graph, and then once more."""
    allowed = max(ALLOWED[each.dtype] for each in operands)
    found = []
    for function, leaves in (
        (formula, [each.double().requires_grad_() for each in operands]),
        (fused, [each.to(device, copy=True).requires_grad_() for each in operands]),
    ):
        outputs = function(*leaves)
        loss = sum((each * torch.arange(each.numel()).view(each.shape).sin().to(each)).sum() for each in outputs)
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        again = torch.autograd.grad(loss, leaves, create_graph=True)
        penalty = sum(each.float().square().sum() for each in again)
        second = torch.autograd.grad(penalty, leaves, allow_unused=True, retain_graph=True) if penalty.grad_fn else []
        last = torch.autograd.grad(loss, leaves)
        found.append([*outputs, *first, *again, *[each for each in second if each is not None], *last])
    for expected, own in zip(*found, strict=True):
        assert (own.cpu().double() - expected).norm() <= allowed * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "offset"),
    [
        (torch.float32, torch.float32, 0.0),
        (torch.float32, torch.bfloat16, 1.0),
        (torch.bfloat16, torch.bfloat16, 0.0),
        (torch.bfloat16, torch.bfloat16, 1.0),
        (torch.float16, torch.float32, 0.0),
        (torch.bfloat16, None, 0.0),
    ],
    ids=str,
)
def test_rms_norm(device, dtype, weight_dtype, offset):
    def formula(x, weight=1):
        return [x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * (offset + weight)]

    operands = [torch.randn(2, 3, 40).to(dtype).transpose(0, 1)]
    if weight_dtype:
        operands.append(torch.randn(40).to(weight_dtype))
    assert_follows(lambda x, weight=None: [rms_norm(x, weight, 0.1, offset)], formula, operands, device)


def test_gemmas_small_weights_are_not_lost_beside_the_offset(device):
    """1 + 0.003 is 1 in bf16."""
    inputs = torch.randn(8, 256, device=device).bfloat16()
    scaled, unscaled = (rms_norm(inputs, torch.full_like(inputs[0], weight), 1e-6, 1.0) for weight in (0.003, 0))
    assert (scaled.float().norm() / unscaled.float().norm()).item() == pytest.approx(1.003, abs=5e-4)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(("activation", "dtype"), [("silu", torch.bfloat16), ("gelu_tanh", torch.float32)], ids=str)
def test_gated_activation(device, activation, dtype, joined):
    def formula(both):
        gate, up = both.chunk(2, -1)
        return [(F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up]

    def fused(both):
        projections = [both.clone()] if joined else [each.clone() for each in both.chunk(2, -1)]
        return [gated_activation(projections, activation, may_overwrite=True)]

    assert_follows(fused, formula, [torch.randn(1, 2, 2 * 4608).to(dtype)], device)


def test_projections_that_others_hold_are_not_overwritten(device):
    gate, up = (torch.randn(2, 24, device=device, requires_grad=True) for _ in range(2))
    before = gate.detach().clone(), up.detach().clone()
    gated_activation([gate, up], "silu", may_overwrite=False).sum().backward()
    assert torch.equal(gate, before[0]) and torch.equal(up, before[1])


def places(layout, pairs):
    pair = torch.arange(pairs)
    return {HALVES: (pair, pair + pairs), ADJACENT: (2 * pair, 2 * pair + 1), SHARED: (pair, pair)}[layout]


@pytest.mark.parametrize(
    ("form", "heads", "table_batch"),
    [
        (RotaryForm(12, HALVES, HALVES, HALVES), (40, 3), 2),
        (RotaryForm(5, ADJACENT, ADJACENT, ADJACENT, -1), (3,), 1),
        (RotaryForm(6, ADJACENT, HALVES, SHARED), (3, 1), 1),
    ],
)
def test_rotary(device, form, heads, table_batch):
    cos, sin = torch.randn(2, table_batch, 5, 2 * form.pairs)

    def formula(*tensors):
        (cos_a, cos_b), (sin_a, sin_b) = (
            [table[:, None, :, where].double() for where in places(form.table, form.pairs)] for table in (cos, sin)
        )
        results = []
        for x in tensors:
            a, b = (x[..., where] for where in places(form.read, form.pairs))
            first, second = places(form.written, form.pairs)
            result = x.clone()
            result[..., first] = a * cos_a - form.sign * b * sin_a
            result[..., second] = b * cos_b + form.sign * a * sin_b
            results.append(result)
        return results

    operands = [torch.randn(2, 5, number, 24).bfloat16().transpose(1, 2) for number in heads]
    tables = cos.to(device), sin.to(device)
    assert_follows(lambda *tensors: rotate(list(tensors), *tables, form, torch.float32), formula, operands, device)


@pytest.mark.parametrize(("called", "drops"), [((0, 1, 2), False), ((0, 2), False), ((0,), True)])
def test_a_group_of_lora_layers(device, called, drops):
    sizes, ranks = (24, 8, 16), (4, 8, 4)
    weights = [torch.randn(size, 16) for size in sizes]
    mask = torch.rand(6, 16).round() * 2

    def formula(x, bias, *matrices):
        source = x * mask if drops else x
        pairs = zip(called, matrices[0::2], matrices[1::2], strict=True)
        outputs = [x @ weights[number].double().t() + 0.5 * source @ down.t() @ up.t() for number, down, up in pairs]
        return [outputs[0] + bias, *outputs[1:]]

    def fused(x, bias, *matrices):
        layers = [
            lora.LoraLayer(weight.to(device), x.new_ones(rank, 16), x.new_ones(size, rank))
            for weight, size, rank in zip(weights, sizes, ranks, strict=True)
        ]
        for number, down, up in zip(called, matrices[0::2], matrices[1::2], strict=True):
            layers[number] = layers[number]._replace(down=down, up=up)
        prepared = lora.prepare_group(x, x * mask.to(device) if drops else None, layers, 0.5)
        biases = [bias, None, None]
        return [lora.lora_output(x, layers[n], biases[n], prepared[n], lambda compute: compute()) for n in called]

    operands = [torch.randn(6, 16), torch.randn(24)]
    for number in called:
        operands += [torch.randn(ranks[number], 16), torch.randn(sizes[number], ranks[number])]
    assert_follows(fused, formula, operands, device)


@pytest.mark.parametrize(("bits", "columns"), list(itertools.product((4, 8), (64, 2100))))
def test_dequantize_is_exact(device, bits, columns):
    rows, blocks = 5, -(-columns // 64)
    codes = torch.randint(2**bits, (rows, blocks * 64))
    scales = torch.randn(rows, blocks).bfloat16()
    if bits == 4:
        stored = codes[:, 0::2] * 16 + codes[:, 1::2]
        levels = torch.tensor(NF4_LEVELS).bfloat16()[codes]
    else:
        stored = codes
        levels = codes.to(torch.int8).bfloat16()
    quantized = torch.cat([stored.to(torch.int8), scales.view(torch.int8)], 1).to(device)
    expected = (levels * scales.repeat_interleave(64, 1))[:, :columns]
    for dtype in ALLOWED:
        assert torch.equal(dequantize(quantized, bits, columns, dtype).cpu(), expected.to(dtype))


@pytest.mark.parametrize(("dtype", "softcap"), [(torch.float32, None), (torch.bfloat16, 4.0)], ids=str)
def test_cross_entropy(device, dtype, softcap):
    logits = (3 * torch.randn(3, 9000)).to(dtype)
    labels = torch.tensor([0, 8500, 8999])
    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(softcap * (wide / softcap).tanh() if softcap else wide, labels, reduction="none")
    expected.sum().backward()
    for with_gradient in (False, True):
        own = logits.to(device, copy=True)
        losses = cross_entropy_(own, labels.to(device), softcap, with_gradient)
        torch.testing.assert_close(losses.cpu().double(), expected.detach(), rtol=1e-5, atol=0)
        wanted = wide.grad if with_gradient else wide.detach()
        torch.testing.assert_close(own.cpu().double(), wanted, rtol=ALLOWED[dtype], atol=1e-9)


def test_a_sum_past_the_range_of_fp16(device):
    total = torch.ones(8, 8, device=device)
    left = torch.full((8, 1024), 100.0, dtype=torch.float16, device=device)
    add_product_(total, left, left.t())
    assert total.unique().tolist() == [1 + 1024 * 100 * 100]
