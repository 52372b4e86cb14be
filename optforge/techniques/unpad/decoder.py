"""Finds a language model's decoder, and lets its attention take cu_seqlens in the place of a mask.

The decoder is the part that takes input_ids, attention_mask and position_ids to the input of the vocabulary head, such
as the `LlamaModel` inside a `LlamaForCausalLM`. Unpadding wraps it, so the head and the loss see the usual shapes.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from optforge.kernels.varlen_attention import is_varlen_mask, varlen_attention
from optforge.techniques.huggingface import causal_part, pretrained_parts


class Decoder(NamedTuple):
    """A module, and the name of its method that runs the decoder."""

    module: nn.Module
    method: str  # "forward" in transformers, and "decode_records" in optforge's GPT

    def call(self, **arguments: Any) -> Any:
        """Runs the decoder, with whatever patches its method has by now. The module's own hooks do not run."""
        return getattr(self.module, self.method)(**arguments)

    @property
    def is_from_transformers(self) -> bool:
        """Whether this is a transformers model, and not optforge's GPT."""
        return self.method == "forward"

    @property
    def window(self) -> float:
        """The longest record in which every layer attends to all earlier tokens, as varlen attention does."""
        config = getattr(self.module, "config", None)
        sizes = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        return min((size for size in sizes if size), default=math.inf)

    @property
    def without_cache(self) -> dict[str, Any]:
        """The arguments that switch the key/value cache off, for a batch that is unpadded or packed."""
        return {"use_cache": False} if self.is_from_transformers else {}

    def taking_cu_seqlens(self) -> AbstractContextManager[None]:
        """Returns a scope in which the decoder takes a varlen mask. optforge's GPT always does."""
        return _varlen_in_transformers() if self.is_from_transformers else nullcontext()


def decoder_of(model: nn.Module) -> Decoder | None:
    """Returns the decoder of a causal transformers model or of optforge's GPT, and None for any other model."""
    if not pretrained_parts(model):
        for module in model.modules():
            if hasattr(module, "decode_records"):
                return Decoder(module, "decode_records")
        return None

    language_model = causal_part(model)
    if language_model is None:
        return None
    decoder = language_model.get_decoder()
    if decoder is language_model or decoder not in pretrained_parts(language_model):
        return None
    return Decoder(decoder, "forward")


@contextmanager
def _varlen_in_transformers() -> Iterator[None]:
    """Replaces the "sdpa" entry of transformers' attention functions, in the whole process."""
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    stock_sdpa = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
    if functions["sdpa"] is not stock_sdpa:  # An outer scope has replaced it, or the user has registered their own.
        yield
        return
    functions["sdpa"] = _varlen_or_sdpa
    try:
        yield
    finally:
        del functions["sdpa"]  # This deletes only the override, and the stock function shows again.


def _varlen_or_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if is_varlen_mask(attention_mask):
        dropout = kwargs.get("dropout", 0.0)
        scale = kwargs.get("scaling")
        return varlen_attention(query, key, value, attention_mask, dropout, scale), None

    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)
