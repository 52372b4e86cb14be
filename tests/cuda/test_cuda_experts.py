"""Grouped experts on a GPU: their results, their waits, and what is kept and captured."""

import pytest
import torch

from optforge import RecipeError
from optforge.kernels import grouped_matmul
from optforge.kernels.checked import failed_kernels
from optforge.kernels.grouped_matmul import GroupedAdapter, grouped_linear
from optforge.kernels.quantize import QuantizedLayout
from optforge.techniques.experts import group_experts
from optforge.techniques.patches import Patches
from tests.cuda.test_cuda_unpad import name_of, waits
from tests.helpers import Training
from tests.parallel.parallel_models import decoder
from tests.simulated_gpu import observing
from tests.techniques.test_expert_adapters import lora

pytestmark = pytest.mark.cuda
LAYERS = 2


def batches():
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(3, 67, (2, 8), generator=generator) for _ in range(5)]
    return [({"input_ids": each, "labels": each}, None) for each in tokens]


def experts(family="qwen3_moe", **changes):
    return Training(lambda: decoder(family, **changes), batches, None, device="cuda")


def steady_calls(training, *overrides):
    with training.start(*overrides) as run:
        for batch in batches()[:3]:
            run.step(*batch)
        with observing() as calls:
            run.step(*batches()[3])
    return calls


@pytest.mark.gpus("a100", "h100")
def test_they_train_as_the_loop_does():
    training = experts(num_experts_per_tok=6, experts_implementation="eager")  # so rounding changes no token's experts
    training.check(atol=1e-4)
    assert training.under("precision=bf16").update_error(training.plain(), training.start_weights()) < 0.05


@pytest.mark.simulated_only
@pytest.mark.gpus("a100", "rtx4090", "h100")
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.thorough)])
def test_no_layer_waits_from_the_a100_on(precision):
    for_the_norm = 1 if precision == "fp16" else 0
    assert len(waits(steady_calls(experts(), f"precision={precision}"))) == for_the_norm


@pytest.mark.simulated_only
@pytest.mark.gpus("t4")
def test_on_an_older_gpu_a_layer_waits_once_and_a_graph_is_refused():
    assert len(waits(steady_calls(experts(), "checkpointing=selective"))) == LAYERS
    with pytest.raises(RecipeError, match=r"the experts: .* an A100 or a newer GPU.* Use cuda_graphs=none"):
        experts().start("cuda_graphs=step")


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(each, marks=pytest.mark.thorough) for each in (torch.float16, torch.float32))],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_kernels_agree_with_one_matmul_for_each_row(dtype, is_transposed, monkeypatch):
    """Some groups are empty and one spans three tiles. No tile divides a size, and the last chunk has one group."""
    monkeypatch.setitem(grouped_matmul._ELEMENTS_CONVERTED_AT_ONCE, "cuda", 2 * 70 * 150)
    torch.manual_seed(0)
    counts = torch.tensor([0, 260, 1, 0, 37])
    group_of_row = torch.repeat_interleave(counts)
    layout = QuantizedLayout(4, 150 if is_transposed else 70, torch.float32)
    weights = layout.rounded(torch.randn(5, 70, 150) if is_transposed else torch.randn(5, 150, 70))
    trained = [torch.randn(*shape).to(dtype).float() for shape in [(298, 70), (5, 3, 70), (5, 3, 150), (298, 150)]]

    rows, down, up, upstream = (each.clone().requires_grad_() for each in trained)
    matrices = (weights if is_transposed else weights.mT) + 0.5 * down.mT @ up
    result = torch.einsum("ri,rio->ro", rows, matrices[group_of_row])
    expected = [result, *torch.autograd.grad(result, [rows, down, up], upstream)]

    rows, down, up, upstream = (each.cuda().requires_grad_() for each in trained)
    quantized = layout.encode(weights, rows.device)
    ends = counts.cumsum(0).int().cuda()
    result = grouped_linear(rows.to(dtype), quantized, ends, is_transposed, layout, GroupedAdapter(down, up, 0.5))
    found = [result, *torch.autograd.grad(result, [rows, down, up], upstream.to(dtype))]

    assert not failed_kernels(rows.device)
    for one, other in zip(found, expected, strict=True):
        assert (one.float().cpu() - other).norm() < max(2 * torch.finfo(dtype).eps, 1e-5) * other.norm()


@pytest.mark.simulated_only
def test_selective_checkpointing_keeps_the_grouped_matmuls():
    def count(checkpointing):
        calls = steady_calls(experts(), "precision=bf16", f"checkpointing={checkpointing}")
        return [name_of(call) for call in calls].count("_grouped_mm")

    assert count("selective") == count("none") == 6 * LAYERS


def gradients_of_experts(dtype, device, tokens):
    """Of gpt-oss's experts, for tokens that all choose all four of them. The weights and inputs are exact in bf16."""
    torch.manual_seed(0)
    module = decoder("gpt_oss").model.layers[0].mlp.experts.bfloat16().to(device, dtype)
    hidden = torch.randn(tokens, 32).bfloat16().to(device, dtype).requires_grad_()
    choices = torch.rand(tokens, 4).argsort(1).to(device)
    with Patches() as patches:
        group_experts(module, patches)
        module(hidden, choices, torch.full((tokens, 4), 0.25, dtype=dtype, device=device)).float().sum().backward()
    gradients = {name: weight.grad for name, weight in module.named_parameters()} | {"hidden": hidden.grad}
    return {name: gradient.float().cpu() for name, gradient in gradients.items()}


@pytest.mark.real_gpu("the simulated GPU adds in fp32 where a real one rounds after each atomic")
def test_the_gradients_of_many_tokens_are_close_to_those_in_fp32():
    found = gradients_of_experts(torch.bfloat16, "cuda", 1024)
    exact = gradients_of_experts(torch.float32, "cpu", 1024)
    for name in exact:
        assert (found[name] - exact[name]).norm() < 0.01 * exact[name].norm(), name


@pytest.mark.simulated_only
@pytest.mark.gpus("a100", "h100")
def test_no_gradient_is_summed_by_atomics_in_half_precision():
    with observing() as calls:
        gradients_of_experts(torch.bfloat16, "cuda", tokens=8)
    sums = [call for call in calls if name_of(call).startswith(("index_add", "scatter_add", "_index_put"))]
    assert [call.args[0].dtype for call in sums] == [torch.float32] * 2  # the two biases


@pytest.mark.gpus("a100")
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", ["precision=bf16", "quantization=nf4"]),
        pytest.param("qwen3_moe", ["precision=fp16"], marks=pytest.mark.thorough),
        pytest.param("gpt_oss", ["precision=bf16", "checkpointing=full"], marks=pytest.mark.thorough),
        pytest.param("llama4", ["precision=bf16", "quantization=nf4"], marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", ["precision=bf16"], marks=pytest.mark.thorough),
    ],
)
def test_a_step_with_adapters_is_captured(family, overrides):
    """The replays get other tokens than the capture did, so their experts get other numbers of rows."""
    steps = 5 if "precision=fp16" in overrides else 4  # fp16 takes a third warm-up.
    training = lora(family, device="cuda", steps=steps, **({"num_hidden_layers": 1} if family == "qwen3_moe" else {}))
    captured = training.under(*overrides, "cuda_graphs=step")
    assert captured.applied["replays"] > 1
    assert captured.update_error(training.under(*overrides), training.start_weights()) < 0.01


@pytest.mark.thorough
@pytest.mark.gpus("a100", "h100")
def test_a_step_that_trains_unaligned_experts_is_captured():
    training = experts(moe_intermediate_size=12)
    captured = training.under("precision=bf16", "cuda_graphs=step")
    assert captured.applied["replays"]
    assert captured.update_error(training.under("precision=bf16"), training.start_weights()) < 0.01


@pytest.mark.thorough
@pytest.mark.gpus("a100", "h100")
def test_adapters_train_as_under_peft():
    training = lora("gpt_oss", device="cuda", num_experts_per_tok=4)  # so rounding changes no token's experts
    plain = lora("gpt_oss", num_experts_per_tok=4).plain()
    assert training.under().update_error(plain, training.start_weights()) < 1e-3
    assert training.under("precision=bf16").update_error(plain, training.start_weights()) < 0.05


@pytest.mark.thorough
@pytest.mark.gpus("a100", "h100")
def test_a_block_compiles_as_one_graph():
    training = experts(num_experts_per_tok=6)
    compiled = training.under("precision=bf16", "compile_mode=default")
    assert compiled.applied["blocks_compiled"] == LAYERS and not compiled.applied["graph_breaks"]
    assert compiled.update_error(training.under("precision=bf16"), training.start_weights()) < 0.05


def test_the_operators_that_read_the_routing_are_marked_as_unsafe_for_cuda_graphs():
    for name in ("group_ends_to_host", "grouped_product", "grouped_outer_product"):
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.optforge, name).default.tags
