"""The towers of a multimodal language model, such as its vision encoder, which run only for some batches.

A rank whose micro-batch has no image never calls the vision tower. So nothing inside a tower may start a collective,
since the other ranks would not join it:

    FSDP2 and ZeRO-3                 A tower's block is no unit. Its frozen weights stay whole on every rank, and its
                                     trained ones belong to the root unit, which every rank gathers in every pass.
    tensor and context parallelism   A tower is replicated, and runs on full sequences.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.patches import Patches
from optforge.techniques.unpad.decoder import decoder_of


def decoder_blocks(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the blocks that are in no tower. Only a language model with a known decoder has towers."""
    blocks = list(blocks)
    decoder = decoder_of(model)
    if decoder is None:
        return blocks
    in_decoder = set(decoder.module.modules())
    return [block for block in blocks if block in in_decoder] or blocks


def frozen_tower_weights(model: nn.Module, blocks: list[nn.Module]) -> set[Tensor]:
    """Returns the frozen weights of the towers' blocks.

    Sharding them would save nothing: as a part of the root unit they would be gathered during the whole step, even for
    a batch of text.
    """
    in_towers = set(blocks) - set(decoder_blocks(model, blocks))
    return {weight for block in in_towers for weight in block.parameters() if not weight.requires_grad}


def make_backward_reach_first_block(model: nn.Module, blocks: list[nn.Module], patches: Patches) -> None:
    """Gives the input of the decoder's first block a gradient in every micro-batch, if a tower or a projector trains.

    With frozen embeddings, as under LoRA, that input otherwise has a gradient only on a rank that has images. That rank
    would go backward through other blocks than the rest, or reduce the first block's gradients at another time.
    """
    decoder = decoder_of(model)
    language_blocks = decoder_blocks(model, blocks)
    if decoder is None or len(language_blocks) == len(blocks):
        return
    language_weights = {*decoder.module.parameters(), *model.get_output_embeddings().parameters()}  # type: ignore[operator]
    if not any(weight.requires_grad for weight in model.parameters() if weight not in language_weights):
        return

    @torch.compiler.disable
    def require_gradient(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, *others = tensors_in((args, kwargs))
        if hidden.requires_grad or not torch.is_grad_enabled():
            return None
        # The copy is no leaf, so the block may change it in place.
        return with_tensors((args, kwargs), [hidden.detach().requires_grad_().clone(), *others])

    hook = language_blocks[0].register_forward_pre_hook(require_gradient, with_kwargs=True, prepend=True)
    patches.enter_context(hook)
