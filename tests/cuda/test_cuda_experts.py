"""Grouped experts on a GPU: their results, their waits, and what is kept and captured."""

import pytest
import torch

from optforge import RecipeError
from optforge.techniques.experts import group_experts
from optforge.techniques.patches import Patches
from tests.cuda.test_cuda_unpad import name_of, waits
from tests.helpers import Training
from tests.parallel.parallel_models import decoder
from tests.simulated_gpu import observing

pytestmark = pytest.mark.cuda
LAYERS = 2


def batches():
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(3, 67, (2, 8), generator=generator) for _ in range(5)]
    return [({"input_ids": each, "labels": each}, None) for each in tokens]


def experts(family="qwen3_moe", **changes):
    return Training(lambda: decoder(family, **changes), batches, None, device="cuda")


def has_grouped_kernel():
    return torch.cuda.get_device_capability()[0] in (9, 10)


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
@pytest.mark.parametrize("checkpointing", ["none", "selective"])
def test_in_bf16_a_layer_waits_once_unless_torch_has_a_grouped_kernel(checkpointing):
    calls = steady_calls(experts(), "precision=bf16", f"checkpointing={checkpointing}")
    assert len(waits(calls)) == (0 if has_grouped_kernel() else LAYERS)


@pytest.mark.simulated_only
@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize(("precision", "for_the_norm"), [("fp32", 0), ("fp16", 1)])
def test_in_other_precisions_a_layer_waits_once(precision, for_the_norm):
    assert len(waits(steady_calls(experts(), f"precision={precision}"))) == LAYERS + for_the_norm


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


@pytest.mark.gpus("a100", "h100")
def test_a_step_is_captured_only_with_the_grouped_kernel():
    training = experts(num_experts_per_tok=6)
    if has_grouped_kernel():
        captured = training.under("precision=bf16", "cuda_graphs=step")
        assert captured.applied["replays"]
        assert captured.update_error(training.under("precision=bf16"), training.start_weights()) < 0.05
    else:
        with pytest.raises(RecipeError, match=r"the experts: .* only for Hopper and B200.* Use cuda_graphs=none"):
            training.start("precision=bf16", "cuda_graphs=step")


def test_the_refusal_names_a_precision_or_sizes_that_the_grouped_kernel_does_not_take():
    if not has_grouped_kernel():
        pytest.skip("this GPU has no grouped kernel")
    with pytest.raises(RecipeError, match=r"not precision=fp16.* Use precision=bf16 or cuda_graphs=none"):
        experts().start("precision=fp16", "cuda_graphs=step")
    with pytest.raises(RecipeError, match="sizes that 8 divides"):
        experts(moe_intermediate_size=12).start("precision=bf16", "cuda_graphs=step")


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
