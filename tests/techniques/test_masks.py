"""A transformers model gives the same results without reading its masks on the host, inside a capture too."""

import contextlib

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import optforge
from optforge import RecipeError
from tests.helpers import Training, attention_kernels_used, never_waiting, token_batches

SIZES = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
CONFIGS = {
    "llama": ("llama", {"num_key_value_heads": 1}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "gpt2": ("gpt2", {"pad_token_id": 0, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    "window": ("mistral", {"num_key_value_heads": 1, "sliding_window": 4}),
    "longrope": ("phi3", {"pad_token_id": 0, "rope_parameters": LONGROPE, "original_max_position_embeddings": 12}),
}
ONES = torch.ones(8, 12, dtype=torch.int64)
PADDED, PACKED = ONES.triu(), torch.cat([torch.arange(5), torch.arange(7)]).repeat(8, 1)
EXTRAS = {
    "none": {},
    "ones": {"attention_mask": ONES},
    "counting": {"position_ids": ONES.cumsum(1)},
    "padded": {"attention_mask": PADDED},
    "packed": {"position_ids": PACKED},
}


def causal(name, use_cache=False):
    kind, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings, use_cache=use_cache, initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config)


def training(name, *extras, **settings):
    batches = [
        ({"input_ids": ids.contiguous(), "labels": ids.contiguous(), **EXTRAS[extra]}, None)
        for (ids, _), extra in zip(token_batches(len(extras)), extras, strict=True)
    ]
    return Training(**{"model": lambda: causal(name), "batches": lambda: batches, "loss_fn": None, **settings})


@pytest.mark.parametrize("name", CONFIGS)
def test_every_kind_of_mask_trains_as_it_does_unwrapped(name):
    training(name, "none", *EXTRAS).check("micro_batch=3", atol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "use_cache"), [*((name, False) for name in CONFIGS), ("llama", True)])
def test_a_steady_forward_pass_reads_nothing(name, use_cache):
    extras = [extra for extra in EXTRAS if name != "longrope" or "position_ids" not in EXTRAS[extra]]
    case = training(name, "none", *extras, model=lambda: causal(name, use_cache), device="cuda")
    first, *batches = case.batches()
    with case.start() as run, contextlib.ExitStack() as guard:
        run.step(*first)
        run.model.base_model.register_forward_pre_hook(lambda *_: guard.enter_context(never_waiting()) and None)
        run.model.base_model.register_forward_hook(lambda *_: guard.close())
        assert all(run.step(*batch).loss.isfinite() for batch in batches)


@pytest.mark.cuda
def test_only_padding_and_packing_cost_a_dense_mask():
    case = training("llama", *EXTRAS, device="cuda")
    kernels = []
    before_hopper = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    with before_hopper, case.start("precision=bf16", "micro_batch=3", "fusion.unpad=false") as run:
        for batch in case.batches():
            with attention_kernels_used() as used:
                run.step(*batch)
            kernels.append(used[-1])
    assert kernels == ["flash"] * 3 + ["efficient"] * 2


def test_rotary_embeddings_still_rescale_for_long_inputs():
    rows = [token_batches(1, length=length)[0][0].contiguous() for length in (8, 8, 16, 8, 8, 16)]
    batches = [({"input_ids": ids, "labels": ids}, None) for ids in rows]
    training("longrope", batches=lambda: batches).check(atol=1e-4)


def test_positions_and_masks_that_a_wrapper_makes_are_honoured():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = causal("llama")

        def forward(self, input_ids, labels, attention_mask):
            packed = self.inner(input_ids, None, PACKED, labels=labels)
            attention_mask[:, :3] = 0
            packed.loss = packed.loss + self.inner(input_ids, attention_mask, labels=labels).loss
            return packed

    ids = token_batches(1)[0][0].contiguous()
    batches = lambda: [({"input_ids": ids, "labels": ids, "attention_mask": ONES.clone()}, None)]  # noqa: E731
    Training(model=Wrapper, batches=batches, loss_fn=None).check(atol=1e-4)


@pytest.mark.cuda
def test_transformers_is_left_as_it_was():
    masking, attention = transformers.masking_utils, F.scaled_dot_product_attention
    before = dict(vars(masking)), dict(masking.ALL_MASK_ATTENTION_FUNCTIONS)
    training("llama", "none", device="cuda").under("attention=efficient")
    assert (dict(vars(masking)), dict(masking.ALL_MASK_ATTENTION_FUNCTIONS)) == before
    assert F.scaled_dot_product_attention is attention


@pytest.mark.parametrize("name", ["llama", "eager"])
@pytest.mark.cuda
def test_a_captured_step_follows_the_masks(name):
    extras = ["ones"] * 4 + ["padded"] * 4 + ["ones"]
    applied = training(name, *extras, device="cuda").check("cuda_graphs=step", "micro_batch=3", atol=1e-4).applied
    assert (applied["captured_graphs"], applied["replays"]) == (2, 5)


@pytest.mark.parametrize("extra", ["none", "ones"])
@pytest.mark.cuda
def test_flash_attention_is_captured(extra):
    case = training("llama", *[extra] * 4, device="cuda")
    outcome = case.under("cuda_graphs=step", "attention=flash", "precision=bf16")
    assert outcome.applied["replays"] == 2


@pytest.mark.parametrize("extra", ["none", "counting"])
@pytest.mark.cuda
def test_a_capture_gives_the_blocks_what_the_warm_ups_did(extra):
    """Or Dynamo would compile them anew inside it."""
    case, masks = training("llama", *[extra] * 3, device="cuda"), []
    with case.start("cuda_graphs=step") as run:
        note = lambda _, args, kwargs: masks.append(kwargs["attention_mask"])  # noqa: E731
        run.model.model.layers[0].register_forward_pre_hook(note, with_kwargs=True)
        for batch in case.batches():
            run.step(*batch)
    assert masks == [None] * 3


@pytest.mark.thorough
@pytest.mark.parametrize("scope", ["block", "model"])
@pytest.mark.cuda
def test_nothing_is_compiled_after_the_first_step(scope):
    case, graphs = training("gpt2", *["none"] * 4, device="cuda"), []
    with case.start("compile_mode=default", f"compile_mode.scope={scope}", "cuda_graphs=step") as run:
        for batch in case.batches():
            run.step(*batch)
            graphs.append(run.applied["compiled_graphs"])
    assert graphs[0] == graphs[-1] > 0


@pytest.mark.cuda
def test_graphed_inference_of_a_transformers_model():
    model, ids = causal("eager").cuda().eval(), token_batches(1)[0][0].cuda()
    call = optforge.graphed(model, {"input_ids": ids, "attention_mask": ONES.cuda()})
    padded = {"input_ids": ids, "attention_mask": PADDED.cuda()}
    torch.testing.assert_close(call(**padded).logits, model(**padded).logits)


@pytest.mark.cuda
def test_the_efficient_kernel_runs_grouped_queries():
    case = training("llama", "none", "padded", device="cuda")
    outcome = case.under("attention=efficient", "checkpointing=full")
    outcome.assert_equals(case.plain(), atol=1e-4)


@pytest.mark.cuda
def test_flash_attention_with_padding_is_refused_with_the_cause():
    with pytest.raises(RecipeError, match=r"no padding.*Use attention=auto"):
        training("llama", "padded", device="cuda").under("attention=flash", "precision=bf16")
