import pytest
import torch

import optforge
from optforge.generation.decoders import make_decoder
from optforge.generation.gpt_decoder import Sampling
from optforge.generation.inference import Inference
from optforge.interface import Interface
from optforge.models.bundle import ModelBundle
from tests.helpers import good_job, job, small_gpt

PROMPTS = [[5, 9, 2, 40, 7], [3], [11, 12]]


def lively_gpt():
    torch.manual_seed(0)
    model = small_gpt(context=32, width=16)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight)
    return model


def decode(prompts, *overrides, device="cpu", sampling=None, new_tokens=12, applied=None):
    bundle, steps = ModelBundle(lively_gpt(), Interface("causal", context=32), None), []
    with Inference(bundle.model, optforge.load_recipe(*overrides), torch.device(device), len(prompts)) as inference:
        make_decoder(bundle, inference, prompts, new_tokens, sampling or Sampling())(steps.append)
        if applied is not None:
            applied.update(inference.applied)
    return torch.stack(steps, 1).tolist()


@pytest.mark.parametrize("fusion", ["auto", "none"])
def test_a_cached_batch_equals_each_prompt_with_no_cache(fusion):
    model, expected, applied = lively_gpt(), [], {}
    for prompt in PROMPTS:
        tokens = list(prompt)
        for _ in range(12):
            tokens.append(model(torch.tensor([tokens]))[0, -1].argmax().item())
        expected.append(tokens[len(prompt) :])
    assert len({token for row in expected for token in row}) > 3
    assert decode(PROMPTS, f"fusion={fusion}", applied=applied) == expected
    assert ("packed_weights" in applied["fusions"]) == (fusion == "auto")


@pytest.mark.thorough
def test_no_recompile_as_the_text_grows():
    applied = {}
    assert decode(PROMPTS, "compile_mode=default", applied=applied, new_tokens=20) == decode(PROMPTS, new_tokens=20)
    assert (applied["blocks_compiled"], applied["compiled_graphs"]) == (3, 2)  # one for the prompt, one for a step


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_decodes(precision):
    applied = {}
    assert decode(PROMPTS, f"precision={precision}", applied=applied, new_tokens=2) == decode(PROMPTS, new_tokens=2)
    assert applied["dtypes"]["weights"] != "float32"


def test_sampling_follows_temperature_and_top_k():
    torch.manual_seed(0)
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0])
    drawn = Sampling(2.0, top_k=3).choose(logits.expand(20000, 4)).flatten().bincount(minlength=4) / 20000
    torch.testing.assert_close(drawn, torch.cat([(logits[:3] / 2).softmax(0), torch.zeros(1)]), atol=0.015, rtol=0)


def test_a_seed_repeats_a_sample_and_the_text_is_streamed(tmp_path, capsys):
    def sample(seed):
        return good_job(tmp_path, "task=generate", "generate.temperature=1", "generate.new_tokens=16", f"seed={seed}")[
            "generate"
        ]

    first = sample(1)
    assert first == sample(1) != sample(2)
    assert "The meaning of life is" in capsys.readouterr().out


@pytest.mark.parametrize("model", [["model=gpt2"], ["model=hf", "model.name=openai-community/gpt2"]], ids=["own", "hf"])
@pytest.mark.thorough
def test_greedy_gpt2_tokens_equal_those_of_transformers(tmp_path, model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompts = ["The capital of France is", "Hello"]
    tokenizer, reference = (
        auto.from_pretrained("openai-community/gpt2") for auto in (AutoTokenizer, AutoModelForCausalLM)
    )
    encoded = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    expected = [reference.generate(**ids, max_new_tokens=16, do_sample=False)[0, -16:].tolist() for ids in encoded]
    results = good_job(tmp_path, "task=generate", *model, f"generate.prompts={prompts}", "generate.new_tokens=16")
    assert results["generate"]["tokens"] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["generate.new_tokens=2000"], "context of 1024"),
        (["model=lstm"], "needs model=gpt2"),
        (["generate.prompts=['']"], "empty"),
    ],
)
def test_refusals(tmp_path, overrides, message):
    assert message in job(tmp_path, "task=generate", *overrides)["reason"]
