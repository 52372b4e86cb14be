"""Finds out whether a multimodal model reads its embedding's weight by itself, before it calls its decoder.

The Gemma 4 of transformers 5.17 does, with `embed_tokens.weight[pad_token_id]`. If the vocabulary were sharded, each
rank would get another word's row there. The parity check would not show that: it runs only the decoder, and the row
matters only for images.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optforge.runtime.trees import tensors_in
from optforge.techniques.huggingface import causal_part, text_decoder, towers
from optforge.tracing.parity import ModelCopy


class _ReachedDecoder(BaseException):
    """Leaves the model's forward method. No `except Exception` in the model can catch this."""


class _DirectReads(TorchFunctionMode):
    """Notes whether anything but a look-up computes a tensor from `weight`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.were_found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_other_use = isinstance(result, Tensor) and func is not nn.functional.embedding
        if is_other_use and any(tensor is self.weight for tensor in tensors_in((args, kwargs))):
            self.were_found = True
        return result


def reads_embedding_directly(model: nn.Module) -> bool:
    """Runs a copy of a multimodal language model up to its decoder. For any other model it returns False."""
    if not towers(model) or text_decoder(model) is None:
        return False

    copy = ModelCopy(model, "Use tensor_parallel=1.")
    language_model = causal_part(copy.model)

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _ReachedDecoder

    text_decoder(copy.model).forward = stop
    reads = _DirectReads(language_model.get_input_embeddings().weight)
    with copy.with_random_weights(blocks=[]), reads, suppress(_ReachedDecoder):
        language_model(input_ids=torch.full((1, 4), 3))
    return reads.were_found
