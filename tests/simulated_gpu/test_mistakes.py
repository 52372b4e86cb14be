"""Planted mistakes that a CPU lets through, and that the simulated GPU has to catch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from optforge.runtime.launcher import launch
from tests.helpers import Training, never_waiting, vector_batches
from tests.simulated_gpu import observing, with_values, without_values

triton = pytest.importorskip("triton")  # torch brings it on Linux
tl = triton.language

pytestmark = [pytest.mark.cuda, pytest.mark.simulated_only]  # some of them would break a real GPU's context for good


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def attend_within_records(ends, longest):
    tokens = ones(8, 2, 64, dtype=torch.float16)
    return torch.ops.aten._flash_attention_forward(tokens, tokens, tokens, ends, ends, longest, longest, 0, True, False)


def multiply_in_float8(depth):
    matrix = ones(32, depth, dtype=torch.float8_e4m3fn)
    return torch._scaled_mm(matrix, matrix.t(), ones(), ones(), out_dtype=torch.bfloat16)


@triton.jit
def fill(target, value):
    tl.store(target + tl.program_id(0), value)


MISTAKES = {
    "a tensor left on the host": (lambda: ones(4) + torch.ones(4), "same device"),
    "int64 ends of records": (lambda: attend_within_records(torch.tensor([0, 8]).cuda(), 8), "int32"),
    "a float8 size that 16 does not divide": (lambda: multiply_in_float8(24), "divisible by 16"),
    "more memory than there is": (lambda: torch.empty(2**40, device="cuda"), "out of memory"),
    "a label past the vocabulary": (lambda: F.cross_entropy(ones(1, 4), torch.tensor([4]).cuda()), "out of bounds"),
    "a failed assertion on the device": (lambda: torch._assert_async(ones() < 0, "planted"), "planted"),
    "a host tensor for Triton": (lambda: fill[(1,)](torch.ones(1), 1), "cannot be accessed from Triton"),
    "a grid that is too large": (lambda: fill[(1, 2**16)](ones(1), 1), "invalid argument"),
}
WAITS = {
    "item": lambda: ones(4).sum().item(),
    "a branch on a tensor": lambda: bool(ones() > 0),
    "a boolean mask": lambda: ones(4)[ones(4) > 0],
    "a constant from the host": lambda: torch.tensor([1.0], device="cuda"),
    "a copy to the host": lambda: ones(4).cpu(),
    "a pageable copy that is meant not to block": lambda: torch.ones(4).to("cuda", non_blocking=True),
    "a synchronization of the device": torch.cuda.synchronize,
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused(name):
    mistake, message = MISTAKES[name]
    with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
        mistake()


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_seen(name):
    with pytest.raises((RuntimeError, AssertionError), match=r"synchronizing|makes the host wait"), never_waiting():
        WAITS[name]()


def test_a_wait_that_a_model_hides_in_its_backward_pass_is_seen():
    def model():
        layer = nn.Linear(6, 6)
        layer.weight.register_hook(lambda gradient: gradient / max(1.0, gradient.norm().item()))
        return layer

    batch = [tensor.cuda() for tensor in vector_batches()[0]]
    with Training(model, loss_fn=F.mse_loss, device="cuda").start() as run:
        for _ in range(3):
            run.step(*batch)
        with observing() as calls:
            run.step(*batch)
    assert [call.op for call in calls if call.stalls] == [torch.ops.aten._local_scalar_dense.default]


def test_a_record_that_is_longer_than_the_kernel_was_told_gets_no_values():
    ends = torch.tensor([0, 2, 8], dtype=torch.int32).cuda()
    output, *_ = attend_within_records(ends, longest=4)
    assert output[:2].isfinite().all() and output[2:].isnan().all()


def test_a_graph_reads_the_address_and_the_number_that_it_captured():
    inputs = captured_inputs = ones(2)
    factor = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = inputs * factor
    inputs = inputs + 1  # the mistake: a new tensor, where the captured one should have been overwritten
    factor = 3
    graph.replay()
    assert output.tolist() == [2, 2] == (captured_inputs * 2).tolist()


@pytest.mark.gpus("t4")
def test_flash_attention_is_refused_before_ampere():
    query = ones(1, 2, 8, 64, dtype=torch.float16)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(query, query, query)


@pytest.mark.gpus("a100")
def test_float8_is_refused_before_ada():
    with pytest.raises(RuntimeError, match="compute capability"):
        multiply_in_float8(32)


def _send_a_host_tensor_over_nccl():
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1))


@pytest.mark.thorough
def test_nccl_takes_no_host_tensor():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        launch(1, _send_a_host_tensor_over_nccl)


def test_the_log_names_each_call_and_its_arguments():
    matrix = ones(2, 2)
    with observing() as calls:
        product = matrix @ matrix
        fill[(4,)](value=7, target=product, num_warps=1)
    multiplied, filled = calls
    assert multiplied.op is torch.ops.aten.mm.default and multiplied.result is product
    assert list(multiplied.arguments) == ["self", "mat2"]
    assert [event.split()[0] for event in multiplied.events] == ["gemm"]
    assert filled.is_triton and filled.op is fill.fn and filled.events == ["kernel fill"]
    assert filled.arguments["target"] is product and filled.arguments["value"] == 7
    assert product.flatten().tolist() == [7] * 4


def test_without_values_memory_is_counted_and_not_touched():
    kept = ones(2)
    before = torch.cuda.memory_allocated()
    with without_values():
        huge = ones(2**33)  # 32 GiB, which the host need not have
        kept += 1
        with with_values():
            kept += 10
    assert torch.cuda.memory_allocated() - before == huge.nbytes
    assert kept.tolist() == [11, 11]
    del huge
    torch.cuda.empty_cache()
