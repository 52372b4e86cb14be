"""One way to decode, for our GPT-2 and for transformers models."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.models.built import Built
from optforge.models.decoding import Decoder, Sampling
from optforge.models.gpt import Gpt
from optforge.training.inference import Inference
from optforge.transforms.graphs import Graphs

OnTokens = Callable[[Tensor], bool]  # gets each step's tokens, and returns whether to stop
Decode = Callable[[OnTokens], None]


def can_decode(built: Built) -> bool:
    generates = built.interface.objective in ("causal", "seq2seq") and hasattr(built.model, "generate")
    return isinstance(built.model, Gpt) or generates


def make_decoder(
    built: Built, inference: Inference, prompts: Sequence[Sequence[int]], new_tokens: int, sampling: Sampling
) -> Decode:
    """A function that decodes the prompts each time that it is called, reusing its cache and graphs."""
    needed, context = max(map(len, prompts)) + new_tokens, built.interface.context
    if context is not None and needed - 1 > context:
        raise RecipeError(
            f"A prompt of {needed - new_tokens} tokens and {new_tokens} new ones is past the model's context of "
            f"{context}. Use a shorter prompt, or fewer new_tokens."
        )
    if not isinstance(built.model, Gpt):
        return _transformers_decoder(built, inference, prompts, new_tokens, sampling)
    fixed_shapes = inference.captures or inference.recipe.compile_mode.name != "none"
    decoder = Decoder(built.model, len(prompts), needed, sampling, fixed_shapes)
    if inference.captures:
        graphs = Graphs(lambda _: decoder.step(), inference.device)
        decoder.run_step = lambda: graphs(())

    def decode(on_tokens: OnTokens) -> None:
        with inference.running():
            inference.start_call()
            for tokens in decoder.generate(prompts, new_tokens):
                inference.start_call()
                if on_tokens(tokens):
                    return

    return decode


def _transformers_decoder(
    built: Built, inference: Inference, prompts: Sequence[Sequence[int]], new_tokens: int, sampling: Sampling
) -> Decode:
    if inference.captures:
        raise RecipeError(
            "A transformers model decodes through its own generate, which cuda_graphs=step cannot capture. "
            "Use cuda_graphs=none, or model=gpt2."
        )
    model: Any = built.model
    longest, pad_id = max(map(len, prompts)), built.interface.pad_id

    def table(rows: Sequence[Sequence[int]], fill: int) -> Tensor:
        on_left = built.interface.objective == "causal"
        padded = [([fill] * (longest - len(row)), list(row))[:: 1 if on_left else -1] for row in rows]
        return torch.tensor([first + second for first, second in padded], device=inference.device)

    options: dict[str, Any] = {"max_new_tokens": new_tokens, "use_cache": True, "num_beams": 1, "pad_token_id": pad_id}
    options |= {"do_sample": sampling.temperature > 0, "eos_token_id": None}  # the caller decides when to stop
    if sampling.temperature:
        options |= {"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": 1.0}
    if inference.recipe.compile_mode.name != "none" and hasattr(model.generation_config, "disable_compile"):
        options |= {"cache_implementation": "static", "disable_compile": True}  # compiled by the recipe instead

    def decode(on_tokens: OnTokens) -> None:
        def stop(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            inference.start_call()
            return torch.full((len(ids),), on_tokens(ids[:, -1]), device=ids.device)

        mask = table([[1] * len(prompt) for prompt in prompts], 0)
        with inference.running():
            model.generate(input_ids=table(prompts, pad_id), attention_mask=mask, stopping_criteria=[stop], **options)

    return decode
