"""The C++ kernels that decode one sequence on a CPU give what torch's give."""

import copy

import pytest
import torch
from torch import nn

from optforge.generation.decoders import make_decoder
from optforge.generation.gpt_decoder import Sampling
from optforge.generation.inference import Inference
from optforge.interface import Interface
from optforge.kernels.cpu.decoding import decoding_kernels
from optforge.models.bundle import ModelBundle
from optforge.runtime import cpp
from optforge.techniques.cpu.streamed_linear import stream_weights
from optforge.techniques.patches import Patches
from tests.helpers import recipe_of, small_gpt

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="the kernels are for x86"
)


@pytest.fixture(params=[1, 3])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def lively_gpt(**sizes):
    torch.manual_seed(0)
    model = small_gpt(context=32, **sizes)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model


def logits_of_each_step(model, *overrides):
    """Decodes twice, so that the second run meets a used cache."""
    logits = []
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output))
    with Inference(model, recipe_of(*overrides), torch.device("cpu"), 1) as inference:
        decode = make_decoder(
            ModelBundle(model, Interface("causal", context=32), None), inference, [[5, 9]], 31, Sampling()
        )
        for _ in range(2):
            decode(lambda _: False)
        return torch.cat(logits), inference.applied["fusions"]


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize(("width", "heads"), [(18, 2), (80, 2), (64, 4)])
def test_a_fused_step_gives_the_models_logits(width, heads):
    fused, fusions = logits_of_each_step(lively_gpt(width=width, heads=heads))
    assert {"streamed_weights", "decoder_step"} <= set(fusions)
    plain, _ = logits_of_each_step(lively_gpt(width=width, heads=heads), "fusion=none")
    torch.testing.assert_close(fused, plain, atol=2e-4, rtol=0)


CHANGES = {
    "hook": lambda model: model.h[1].mlp.register_forward_hook(lambda _, __, output: 2 * output),
    "layer": lambda model: setattr(model.h[1].mlp, "c_proj", nn.Linear(72, 18, bias=False)),
    "forward": lambda model: setattr(model.h[1].mlp, "forward", torch.tanh),
    "eps": lambda model: setattr(model.h[1].ln_1, "eps", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_runs_as_it_is_written(change):
    model = lively_gpt()
    CHANGES[change](model)
    plain, _ = logits_of_each_step(copy.deepcopy(model), "fusion=none")
    logits, fusions = logits_of_each_step(model)
    assert "decoder_step" not in fusions
    torch.testing.assert_close(logits, plain, atol=2e-4, rtol=0)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 2), (48, 67), (100, 256)])
def test_linear_layers_of_any_size(inputs, outputs):
    from transformers.pytorch_utils import Conv1D

    for layer in (nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False), Conv1D(outputs, inputs)):
        rows = [torch.randn(1, 1, inputs), torch.randn(1, 2 * inputs)[:, ::2], torch.randn(3, inputs)]
        with torch.no_grad(), Patches() as patches:
            expected = [layer(row) for row in rows]
            assert stream_weights(layer, patches)
            torch.testing.assert_close([layer(row) for row in rows], expected)
            with torch.profiler.profile() as profile:
                layer(rows[0])
        assert not any("mm" in event.name for event in profile.events())


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_working_compiler_the_weights_are_packed(monkeypatch, recwarn, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cpp, "build", cpp.build.__wrapped__)
    monkeypatch.setattr("optforge.techniques.cpu.streamed_linear.decoding_kernels", decoding_kernels.__wrapped__)
    _, fusions = logits_of_each_step(lively_gpt())
    assert "packed_weights" in fusions and "decoder_step" not in fusions
    assert any("could not build" in str(warning.message) for warning in recwarn) == (compiler == "false")
