"""Decoding under the rules that hold on a GPU: its attention kernels, CUDA graphs and Inductor's."""

import pytest
import torch

from optforge.errors import RecipeError
from optforge.generation import decoders
from optforge.generation.gpt_decoder import Sampling
from optforge.generation.inference import Inference
from optforge.interface import Interface
from optforge.models.bundle import ModelBundle
from optforge.tasks import bench
from tests.helpers import SMALL, attention_kernels_used, job, recipe_of, small_gpt, with_cudnn_attention

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
UNEVEN, EVEN = [[5, 9, 2, 40, 7], [3], [11, 12]], [[5, 9, 2], [3, 11, 12]]


def gpt():
    return ModelBundle(small_gpt(context=32, width=16, layers=2), Interface("causal", context=32), None)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return ModelBundle(LlamaForCausalLM(LlamaConfig(vocab_size=67, **sizes)), Interface("causal"), None)


def bart():
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    model = BartForConditionalGeneration(BartConfig(vocab_size=67, d_model=16, max_position_embeddings=32, **sizes))
    return ModelBundle(model, Interface("seq2seq"), None)


def decode(make, prompts, *overrides, device=CPU):
    """The tokens of two runs of one decoder, and what was applied."""
    torch.manual_seed(0)
    bundle, steps = make(), []
    for weight in bundle.model.parameters():
        weight.data += 0.5 * torch.randn_like(weight)
    with Inference(bundle.model, recipe_of(*overrides), torch.device(device), len(prompts)) as inference:
        decoder = decoders.make_decoder(bundle, inference, prompts, 8, Sampling())
        for _ in range(2):
            decoder(lambda tokens: bool(steps.append(tokens)))
        return torch.stack(steps, 1).tolist(), inference.applied


@pytest.mark.cuda
@pytest.mark.parametrize("captured", ["none", "step"])
@pytest.mark.parametrize("prompts", [UNEVEN, EVEN, [[3]]], ids=["uneven", "even", "one token"])
def test_flash_decodes_with_no_mask(prompts, captured):
    expected, _ = decode(gpt, prompts, "precision=fp16", "attention=math", device=GPU)
    with attention_kernels_used() as picked:
        tokens, _ = decode(gpt, prompts, "precision=fp16", "attention=flash", f"cuda_graphs={captured}", device=GPU)
    assert tokens == expected and set(picked) == {"flash"}


@pytest.mark.cuda
@pytest.mark.parametrize("make", [gpt, llama])
def test_cudnn_is_not_preferred_for_a_cache_that_grows(make):
    with with_cudnn_attention(), attention_kernels_used() as picked:
        decode(make, UNEVEN, "precision=fp16", device=GPU)
        assert torch.backends.cuda.cudnn_sdp_enabled()
    assert picked and "cudnn" not in picked


@pytest.mark.cuda
@pytest.mark.parametrize("make", [gpt, llama, bart])
def test_cudnn_by_choice_sees_one_shape_in_every_step(make):
    expected, _ = decode(make, UNEVEN, "precision=fp16", "attention=math", device=GPU)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        tokens, _ = decode(make, UNEVEN, "precision=fp16", "attention=cudnn", device=GPU)
    kernels = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    assert tokens == expected and kernels == {"aten::_scaled_dot_product_cudnn_attention"}
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    # The prompt's, a step's, and that of a step on an encoder's output.
    assert len({str(call.input_shapes) for call in calls}) == 2 + (make is bart)


@pytest.mark.cuda
def test_a_compiled_transformers_model_with_flash_is_refused():
    recipe = recipe_of("precision=bf16", "attention=flash", "compile_mode=default")
    assert "attention=auto" in decoders.decoding_obstacle(llama(), recipe, GPU)
    assert decoders.decoding_obstacle(gpt(), recipe, GPU) is None


def test_bench_keeps_its_training_figures_when_decoding_fails(tmp_path, monkeypatch):
    def refuse(*_):
        raise RecipeError("no kernel")

    monkeypatch.setattr(bench, "make_decoder", refuse)
    results = job(tmp_path, "task=bench", *SMALL, "bench.train_batches=[2]", "bench.repeats=2")
    assert "no kernel" in results["reason"]
    assert results["metrics"]["train_tokens_per_s"]["2"] > 0 < results["metrics"]["forward_latency_ms"]


@pytest.mark.parametrize("make", [gpt, llama])
def test_reduce_overhead_changes_only_static_inputs(monkeypatch, make):
    """That is Inductor's condition for a CUDA graph. Its graphs are read here, and run as they are."""
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor import compile_fx

    changed_and_static = []

    def read(graph, _, static_input_idxs, **__):
        inputs = graph.graph.find_nodes(op="placeholder")
        writes = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        changed_and_static.append(({inputs.index(write.args[0]) for write in writes}, set(static_input_idxs)))
        return make_boxed_func(graph)

    compile_all = compile_fx.compile_fx
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda *args, **kw: compile_all(*args, **{**kw, "inner_compile": read})
    )
    with torch._functorch.config.patch(enable_autograd_cache=False):
        tokens, _ = decode(make, UNEVEN, "compile_mode=reduce-overhead")
    assert tokens == decode(make, UNEVEN)[0]
    assert changed_and_static and all(changed and changed <= static for changed, static in changed_and_static)


@pytest.mark.cuda
def test_applied_says_when_inductor_made_no_cuda_graph():
    model = torch.nn.Linear(2, 2)
    with Inference(model, recipe_of("compile_mode=reduce-overhead"), GPU) as inference, inference.running():
        model.cpu()
        assert inference.applied["inductor_cuda_graphs"]
        model(torch.ones(1, 2))  # Inductor skips a graph of CPU tensors
        assert not inference.applied["inductor_cuda_graphs"]


@pytest.mark.cuda
@pytest.mark.thorough
@pytest.mark.parametrize("make", [gpt, llama])
def test_inductors_graphs_decode_the_same_tokens(make):
    tokens, applied = decode(make, UNEVEN, "compile_mode=reduce-overhead", device=GPU)
    assert tokens == decode(make, UNEVEN, "attention=math", device=GPU)[0]
    assert applied["inductor_cuda_graphs"]
