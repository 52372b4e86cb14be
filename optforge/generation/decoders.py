"""One way to decode, for our GPT-2 and for transformers models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.generation.fused_decoding import FusedDecoder, has_standard_blocks
from optforge.generation.gpt_decoder import Decoder, Sampling
from optforge.generation.inference import Inference
from optforge.kernels.cpu.decoding import decoding_kernels
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt
from optforge.recipe.recipe import Recipe
from optforge.runtime.devices import machine_of
from optforge.runtime.private import mark_static_address
from optforge.techniques.graphs import Graphs

OnTokens = Callable[[Tensor], bool]  # gets each step's tokens, and returns whether to stop
Prompts = Sequence[Sequence[int]]
Decode = Callable[[OnTokens], None]


def can_decode(bundle: ModelBundle) -> bool:
    generates = bundle.interface.objective in ("causal", "seq2seq") and hasattr(bundle.model, "generate")
    return isinstance(bundle.model, Gpt) or generates


def decoding_obstacle(bundle: ModelBundle, recipe: Recipe, device: torch.device) -> str | None:
    """Why a model that can decode cannot do so under this recipe."""
    if isinstance(bundle.model, Gpt):
        return None
    if recipe.cuda_graphs.is_on:
        return (
            "A transformers model decodes through its own generate, which cuda_graphs=step cannot capture. "
            "Use cuda_graphs=none, or model=gpt2."
        )
    if recipe.attention.takes_no_mask and _has_fixed_shapes(recipe) and machine_of(device).cuda:
        return (
            "A compiled transformers model decodes with a mask, which attention=flash does not take on a GPU. "
            "Use attention=auto or compile_mode=none."
        )
    return None


def check_fits_context(bundle: ModelBundle, prompts: Prompts, new_tokens: int) -> None:
    needed, context = max(map(len, prompts)) + new_tokens, bundle.interface.context
    if context is not None and needed - 1 > context:
        raise RecipeError(
            f"A prompt of {needed - new_tokens} tokens and {new_tokens} new ones is past the model's context of "
            f"{context}. Use a shorter prompt, or fewer new_tokens."
        )


def make_decoder(
    bundle: ModelBundle, inference: Inference, prompts: Prompts, new_tokens: int, sampling: Sampling
) -> Decode:
    """A function that decodes the prompts each time that it is called, reusing its cache and graphs."""
    check_fits_context(bundle, prompts, new_tokens)
    if obstacle := decoding_obstacle(bundle, inference.recipe, inference.device):
        raise RecipeError(obstacle)
    make = _gpt_decoder if isinstance(bundle.model, Gpt) else _transformers_decoder
    decode = make(bundle, inference, prompts, new_tokens, sampling)

    def decode_in_scope(on_tokens: OnTokens) -> None:
        with inference.running(), nullcontext() if _has_fixed_shapes(inference.recipe) else _without_cudnn_attention():
            inference.start_call()
            decode(on_tokens)

    return decode_in_scope


def _has_fixed_shapes(recipe: Recipe) -> bool:
    """Whether each step reads the whole cache. A graph or a compiled kernel has one shape, as has a plan of cuDNN's."""
    return recipe.cuda_graphs.is_on or recipe.compile_mode.is_on or recipe.attention.plans_each_shape


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """From Hopper on torch prefers it, and it would make a new plan for every length of the cache."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def _gpt_decoder(
    bundle: ModelBundle, inference: Inference, prompts: Prompts, new_tokens: int, sampling: Sampling
) -> Decode:
    assert isinstance(bundle.model, Gpt)
    recipe, lengths = inference.recipe, set(map(len, prompts))
    fixed_shapes = _has_fixed_shapes(recipe)
    mask_by_keys = recipe.attention.takes_no_mask and (fixed_shapes or len(lengths) > 1)
    model, capacity = bundle.model, max(lengths) + new_tokens
    fuses = "streamed_weights" in inference.target.fusions and len(prompts) == 1 and not recipe.attention.is_forced
    if fuses and has_standard_blocks(model) and (kernels := decoding_kernels()):
        decoder: Decoder = FusedDecoder(model, capacity, sampling, kernels)
        inference.target.note_fusion("decoder_step")
    else:
        decoder = Decoder(model, len(prompts), capacity, sampling, fixed_shapes, mask_by_keys)
    if recipe.compile_mode.makes_graphs:
        for tensor in (*decoder.keys, *decoder.values):
            mark_static_address(tensor)
    if inference.captures:
        graphs = Graphs(lambda _: decoder.step(), inference.device)
        decoder.run_step = lambda: graphs(())

    def decode(on_tokens: OnTokens) -> None:
        for tokens in decoder.generate(prompts, new_tokens):
            inference.start_call()
            if on_tokens(tokens):
                return

    return decode


def _transformers_decoder(
    bundle: ModelBundle, inference: Inference, prompts: Prompts, new_tokens: int, sampling: Sampling
) -> Decode:
    model: Any = bundle.model
    longest, pad_id = max(map(len, prompts)), bundle.interface.pad_id

    def table(rows: Sequence[Sequence[int]], fill: int) -> Tensor:
        on_left = bundle.interface.objective == "causal"
        padded = [([fill] * (longest - len(row)), list(row))[:: 1 if on_left else -1] for row in rows]
        return torch.tensor([first + second for first, second in padded], device=inference.device)

    options: dict[str, Any] = {"max_new_tokens": new_tokens, "use_cache": True, "num_beams": 1, "pad_token_id": pad_id}
    options |= {"do_sample": sampling.temperature > 0, "eos_token_id": None}  # the caller decides when to stop
    if sampling.temperature:
        options |= {"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": 1.0}
    options |= {"input_ids": table(prompts, pad_id), "attention_mask": table([[1] * len(row) for row in prompts], 0)}
    cache = None
    if _has_fixed_shapes(inference.recipe):
        options["disable_compile"] = True  # compiled by the recipe instead
        name, cache = _static_cache(model, inference, options)
        options |= {name: cache, "cache_implementation": None}

    def decode(on_tokens: OnTokens) -> None:
        def stop(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            inference.start_call()
            return torch.full((len(ids),), on_tokens(ids[:, -1]), device=ids.device)

        if cache is not None:
            cache.reset()
        model.generate(**options, stopping_criteria=[stop])

    return decode


def _static_cache(model: Any, inference: Inference, options: dict[str, Any]) -> tuple[str, Any]:
    """The cache of one uncompiled step, for all later calls to share, so that their CUDA graphs keep its addresses.

    transformers allocates a cache as it first fills it, and marks it as static only if that is not compiled.
    """
    first_step = {
        "cache_implementation": "static",
        "return_dict_in_generate": True,
        "stopping_criteria": [lambda ids, *_, **__: ids.new_ones(len(ids), dtype=torch.bool)],
    }
    with inference.running(), torch.compiler.set_stance("force_eager"):
        output = model.generate(**options, **first_step)
    name = "cache" if "cache" in output else "past_key_values"  # by the version of transformers
    return name, output.get(name)
