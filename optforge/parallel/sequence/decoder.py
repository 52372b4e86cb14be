"""Wraps a transformers decoder, or that of optforge's GPT, whose blocks run on shards of the sequence.

The wrapper does two things that the hooks on the blocks cannot:

- It switches the sharding off for a call with a key/value cache, which holds full sequences.
- transformers collects `hidden_states` and `router_logits` from inside the blocks, where they are sharded. The wrapper
  gives them their full shapes again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.sequence.split import SequenceSplit
from optforge.runtime.collectives import Ranks
from optforge.runtime.scattered import SequenceShard
from optforge.runtime.trees import map_tensors
from optforge.techniques.patches import Patches, forward_of
from optforge.techniques.unpad.decoder import Decoder

_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values")


def wrap_decoder(decoder: Decoder, split: SequenceSplit, patches: Patches) -> None:
    """Wraps the decoder's method, until `patches` is closed."""
    plain_forward = forward_of(decoder.module, decoder.method)

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        config = getattr(module, "config", None)
        if kwargs.get("output_attentions") or getattr(config, "output_attentions", False):
            raise RecipeError("Each rank computes only some of the attention heads. Drop output_attentions.")

        was_on = split.is_on
        split.is_on = was_on and all(kwargs.get(name) in (None, False) for name in _CACHE_ARGUMENTS)
        split.in_decoder = split.is_on
        try:
            output = plain_forward(module, *args, **kwargs)
            if isinstance(output, Mapping) and split.last_shard is not None:
                _unshard_collected_outputs(output, split.last_shard)
            return output
        finally:
            split.is_on = was_on
            split.in_decoder = False
            split.last_shard = None

    patches.set_forward(decoder.module, forward, decoder.method)


def _unshard_collected_outputs(output: Any, last_shard: SequenceShard) -> None:
    """Changes `output` in place. `last_shard` is the output of the last block, which shows how all were sharded."""
    batch, length, _ = last_shard.full_shape
    local_length = last_shard.local.shape[1]

    def with_full_shape(hidden: Tensor) -> Tensor:
        is_local_shard = type(hidden) is Tensor and hidden.shape[1] == local_length
        return replace(last_shard, local=hidden).stand_in() if is_local_shard else hidden

    if output.get("hidden_states"):
        output["hidden_states"] = map_tensors(with_full_shape, output["hidden_states"])

    router_logits = output.get("router_logits")
    if router_logits and len(router_logits[0]) != batch * length:
        output["router_logits"] = _gather_router_logits(router_logits, last_shard)


def _gather_router_logits(router_logits: Sequence[Tensor], last_shard: SequenceShard) -> tuple[Tensor, ...]:
    """Takes each layer's (batch * local positions, experts) to (batch * positions, experts), in one collective."""
    batch, local_length, _ = last_shard.local.shape
    routed_length = len(router_logits[0]) // batch
    all_layers = torch.cat(list(router_logits), -1).view(batch, routed_length, -1)

    # A router beside tensor-parallel experts has seen a sequence that was gathered over the tensor ranks already.
    tensor_ranks = last_shard.tensor if routed_length == local_length else Ranks()
    full = replace(last_shard, local=all_layers, tensor=tensor_ranks).gather()
    return full.flatten(0, 1).split([logits.shape[-1] for logits in router_logits], -1)
