"""The simulated GPU's values against plain torch on the CPU. A real GPU has to pass the same tests."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from optforge.runtime.launcher import launch
from optforge.runtime.world import World
from tests.simulated_gpu import GPUS, installed_gpu

triton = pytest.importorskip("triton")  # torch brings it on Linux
tl = triton.language

pytestmark = pytest.mark.cuda
aten = torch.ops.aten
FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def assert_close(found, expected, allowed):
    error = (found.cpu().double() - expected.double()).norm() / expected.double().norm()
    assert error <= allowed


def assert_same_with_gradients(on_gpu, on_cpu, inputs, allowed=0.01):
    """The CPU gets the inputs in fp32. Each function returns one tensor."""
    gpu_inputs = [tensor.cuda().requires_grad_() for tensor in inputs]
    cpu_inputs = [tensor.float().clone().requires_grad_() for tensor in inputs]
    found = on_gpu(*gpu_inputs)
    expected = on_cpu(*cpu_inputs)
    assert_close(found, expected, allowed)

    upstream = random(*expected.shape, dtype=found.dtype)
    found_gradients = torch.autograd.grad(found, gpu_inputs, upstream.cuda())
    expected_gradients = torch.autograd.grad(expected, cpu_inputs, upstream.float())
    for found_gradient, expected_gradient in zip(found_gradients, expected_gradients, strict=True):
        assert_close(found_gradient, expected_gradient, allowed)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_matmuls_sum_in_fp32():
    left, right, addend = random(8, 64), random(64, 16), random(8, 16)
    product = left.float() @ right.float()
    assert_close(torch.mm(left.cuda(), right.cuda(), out_dtype=torch.float32), product, 1e-6)
    assert_close(addend.cuda().addmm_(left.cuda(), right.cuda(), alpha=2), addend + 2 * product, 0.004)

    total = torch.ones(8, 16, device="cuda")
    torch.addmm(total, left.cuda(), right.cuda(), out_dtype=torch.float32, out=total)
    assert_close(total, product + 1, 1e-6)
    assert_close(total.fill_(torch.nan).addmm_(left.float().cuda(), right.float().cuda(), beta=0), product, 1e-6)


def test_a_list_is_copied_into_another_dtype():
    sources = [random(5, dtype=torch.float32), random(2, 3, dtype=torch.float32)]
    targets = [torch.empty_like(source, dtype=torch.bfloat16, device="cuda") for source in sources]
    torch._foreach_copy_(targets, [source.cuda() for source in sources])
    for target, source in zip(targets, sources, strict=True):
        assert torch.equal(target.cpu(), source.bfloat16())


@pytest.mark.parametrize("shapes", [[(2, 3, 32), (32,)], [(2, 3, 32)], [(32,), (32,)]], ids=str)
def test_rms_norm(shapes):
    def norm(inputs, weight=None):
        return F.rms_norm(inputs, [32], weight)

    assert_same_with_gradients(norm, norm, [random(*shape) for shape in shapes])


@pytest.mark.gpus("a100", "h100")  # only the second has a kernel for it
def test_grouped_matmul():
    ends = torch.tensor([8, 8, 24], dtype=torch.int32, device="cuda")
    assert_same_with_gradients(
        lambda rows, weights: torch._grouped_mm(rows, weights, ends),
        lambda rows, weights: torch.cat([rows[:8] @ weights[0], rows[8:] @ weights[2]]),
        [random(24, 16), random(3, 16, 32)],
    )


@pytest.mark.parametrize("backend", FUSED_ATTENTION, ids=str)
def test_causal_attention(backend):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True, scale=0.3, enable_gqa=key_heads < 4)

    key_heads = 4 if backend == SDPBackend.EFFICIENT_ATTENTION else 2
    operands = [random(2, 4, 12, 16), random(2, key_heads, 12, 16), random(2, key_heads, 12, 16)]
    assert_same_with_gradients(sdpa_kernel(backend)(attend), attend, operands)


def test_attention_with_a_learned_bias():
    operands = [*(random(2, 4, 16, 16, dtype=torch.float32) for _ in range(3)), random(2, 4, 16, 16).float()]
    attend = F.scaled_dot_product_attention
    assert_same_with_gradients(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(attend), attend, operands, 1e-5)


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_attention_within_records_and_a_window(kernel):
    ends = torch.tensor([0, 5, 5, 16], dtype=torch.int32, device="cuda")
    places = torch.arange(16)
    distance = places[:, None] - places
    seen = ((places[:, None] < 5) == (places < 5)) & (distance >= 0) & (distance < 4)

    def on_gpu(*operands):
        if kernel == "flash":
            window = {"window_size_left": 3, "window_size_right": 0}
            return aten._flash_attention_forward(*operands, ends, ends, 11, 11, 0.0, True, False, **window)[0]
        rows = [operand[None] for operand in operands]
        return aten._efficient_attention_forward(*rows, None, ends, ends, 11, 11, 0.0, 1, True)[0][0]

    def on_cpu(*operands):
        mask = seen if kernel == "flash" else ((places[:, None] < 5) == (places < 5)) & (distance >= 0)
        return F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in operands), mask).transpose(0, 1)

    assert_same_with_gradients(on_gpu, on_cpu, [random(16, 2, 16) for _ in range(3)])


@pytest.mark.parametrize("backend", FUSED_ATTENTION, ids=str)
def test_attention_drops_the_same_weights_in_both_passes(backend):
    """With the identity for values, the output is the weights, and their sums are the values' gradient."""
    query = torch.zeros(1, 1, 32, 32, dtype=torch.float16, device="cuda")
    values = torch.eye(32, dtype=torch.float16, device="cuda")[None, None].requires_grad_()
    with sdpa_kernel(backend):
        weights = F.scaled_dot_product_attention(query, query, values, dropout_p=0.5)
    weights.sum().backward()
    assert set(weights.flatten().tolist()) == {0, 2 / 32}
    assert torch.equal(values.grad[0, 0, :, 0], weights[0, 0].sum(0))


def test_log_sigmoid():
    assert_same_with_gradients(F.logsigmoid, F.logsigmoid, [random(8)])


@pytest.mark.gpus(*GPUS)
def test_a_long_sort():
    """It goes through CUB, which picks its code by the GPU's architecture."""
    numbers = torch.randperm(5000)
    assert torch.equal(numbers.cuda().argsort().cpu(), numbers.argsort())


def test_an_lstm():
    on_cpu = nn.LSTM(8, 16)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    inputs = [random(3, 2, 8, dtype=torch.float32)]
    assert_same_with_gradients(lambda x: on_gpu(x)[0], lambda x: on_cpu(x)[0], inputs, 1e-3)


def test_results_whose_size_depends_on_values():
    numbers = torch.tensor([3, 0, 3, 1], device="cuda")
    assert numbers[numbers > 0].tolist() == [3, 3, 1]
    assert numbers.unique().tolist() == [0, 1, 3]
    assert numbers.repeat_interleave(numbers, output_size=7).tolist() == [3] * 6 + [1]
    assert numbers.histc(4, 0, 4).tolist() == [1, 1, 0, 2]


def test_draws_follow_cudas_random_state_alone():
    cpu_state = torch.get_rng_state()
    cuda_state = torch.cuda.get_rng_state()
    first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
    torch.cuda.set_rng_state(cuda_state)
    assert torch.equal(torch.rand(8, device="cuda"), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_a_graph_computes_at_each_replay_and_not_in_its_capture():
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    gate = torch.ones(2, 8, device="cuda")
    total = torch.zeros(2, 8, device="cuda")
    LigerSiLUMulFunction.apply(gate, gate)  # a real GPU builds the kernel now
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += LigerSiLUMulFunction.apply(gate, gate + 1)
        noise = torch.rand(8, device="cuda")
    assert not total.any()

    graph.replay()
    first_noise = noise.clone()
    gate.fill_(2)
    graph.replay()
    assert_close(total, (F.silu(torch.tensor(1.0)) * 2 + F.silu(torch.tensor(2.0)) * 3).expand(2, 8), 1e-6)
    assert not torch.equal(noise, first_noise)


def liger(module, function):
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).apply


def rotated(tensor, cos, sin):
    first, second = tensor.chunk(2, dim=-1)
    return tensor * cos + torch.cat([-second, first], dim=-1) * sin


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_ligers_kernels(dtype):
    allowed = 0.01 if dtype == torch.bfloat16 else 1e-5
    pair = [random(3, 48, dtype=dtype), random(3, 48, dtype=dtype)]
    assert_same_with_gradients(liger("swiglu", "LigerSiLUMulFunction"), lambda a, b: F.silu(a) * b, pair, allowed)
    assert_same_with_gradients(
        liger("geglu", "LigerGELUMulFunction"), lambda a, b: F.gelu(a, approximate="tanh") * b, pair, allowed
    )
    assert_same_with_gradients(
        lambda inputs, weight: liger("rms_norm", "LigerRMSNormFunction")(inputs, weight, 1e-6),
        lambda inputs, weight: F.rms_norm(inputs, [48], weight, 1e-6),
        [pair[0], random(48, dtype=dtype)],
        allowed,
    )

    labels = torch.tensor([5, -100, 47])
    assert_same_with_gradients(
        lambda logits: liger("cross_entropy", "LigerCrossEntropyFunction")(logits.clone(), labels.cuda(), None)[0],
        lambda logits: F.cross_entropy(logits, labels),
        pair[:1],
        allowed,
    )

    angles = torch.randn(1, 3, 8).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    assert_same_with_gradients(
        lambda query, key: torch.cat(liger("rope", "LigerRopeFunction")(query, key, cos.cuda(), sin.cuda()), dim=1),
        lambda query, key: rotated(torch.cat([query, key], dim=1), cos, sin),
        [random(1, 4, 3, 16, dtype=dtype), random(1, 2, 3, 16, dtype=dtype)],
        allowed,
    )


def test_inductors_kernels_in_bf16():
    def block(inputs, weight):
        normed = F.layer_norm(F.gelu(inputs), [48], weight)
        return normed.softmax(-1) * normed.sum(0)

    assert_same_with_gradients(torch.compile(block), block, [random(6, 48), random(48)], 0.02)


def test_programs_that_disagree_after_a_store():
    @triton.jit
    def count_up(counts, total):
        row = tl.program_id(0)
        tl.store(counts + row, tl.load(counts + row) + 10)
        tl.atomic_add(total, 1.0)
        for _ in range(row % 3):
            tl.store(counts + row, tl.load(counts + row) + 1)

    counts = torch.zeros(300, device="cuda")
    total = torch.zeros(1, dtype=torch.bfloat16, device="cuda")
    count_up[(300,)](counts, total)
    assert counts.tolist() == [10, 11, 12] * 100
    assert total.item() == 256  # from there on, adding 1 is lost in bf16's rounding


def test_tritons_operations_on_shapes():
    @triton.jit
    def kernel(source, products, sums, swapped, largest):
        places = tl.program_id(0) * 256 + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        block = tl.load(source + places)
        tl.store(products + places, tl.dot(block, block.T))
        tl.store(sums + places, tl.cumsum(block.to(tl.float32), 1, reverse=True))
        evens, odds = tl.split(tl.reshape(block, (16, 8, 2)))
        tl.store(swapped + places, tl.reshape(tl.join(odds, evens), (16, 16)))
        tl.store(largest + tl.program_id(0) * 16 + tl.arange(0, 16), tl.argmax(block, 0))

    source = random(3, 16, 16)
    products, sums, swapped = torch.empty(3, 3, 16, 16, device="cuda")
    largest = torch.empty(3, 16, dtype=torch.int64, device="cuda")
    kernel[(3,)](source.cuda(), products, sums, swapped, largest)
    assert_close(products, source.float() @ source.float().mT, 1e-6)
    assert_close(sums, source.float().flip(2).cumsum(2).flip(2), 1e-6)
    assert_close(swapped, source.unflatten(2, (8, 2)).flip(3).flatten(2), 0)
    assert torch.equal(largest.cpu(), source.argmax(1))


def _communicate():
    rank = int(torch.distributed.get_node_local_rank())
    device = torch.device("cuda", rank)
    World(device)
    own = torch.full((2,), rank + 1.0, device=device)
    gathered = torch.empty(4, device=device)
    scattered = torch.empty(1, device=device)
    received = torch.empty(2, device=device)

    torch.cuda.set_sync_debug_mode("error")
    dist.all_gather_into_tensor(gathered, own)
    dist.reduce_scatter_tensor(scattered, own, dist.ReduceOp.AVG)
    trade = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(trade):
        work.wait()
    torch.cuda.set_sync_debug_mode("default")
    dist.barrier()
    return installed_gpu(), gathered.tolist(), scattered.item(), received[0].item()


@pytest.mark.simulated_only
def test_launched_ranks_have_a_gpu_each_and_talk_without_waiting():
    gpu = installed_gpu()
    assert launch(2, _communicate) == [(gpu, [1, 1, 2, 2], 1.5, 2), (gpu, [1, 1, 2, 2], 1.5, 1)]


@pytest.mark.simulated_only
@pytest.mark.gpus(*GPUS)
def test_optforge_finds_the_gpu_in_its_table_of_hardware():
    from optforge.runtime.ceilings import published

    entry = published(torch.device("cuda"))
    assert entry.name == installed_gpu()
    assert tuple(entry.capability) == torch.cuda.get_device_capability()
    assert torch.cuda.mem_get_info()[1] / 2**30 == pytest.approx(entry.memory_gb)
