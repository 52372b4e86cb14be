"""What sharding does about the towers of a multimodal model, such as its vision encoder, which only some batches reach.

A rank whose micro-batch has no image never calls the vision tower. So nothing inside a tower may start a collective,
since the other ranks would not join it:

    FSDP2 and ZeRO                   A tower's frozen weights stay whole on every rank. Its trained ones belong to the
                                     root unit, which every rank gathers and reduces in every pass.
    tensor and context parallelism   A tower is replicated, and runs on full sequences.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.huggingface import tower_weights, towers
from optforge.techniques.patches import Patches


def outside_towers(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the blocks that are in no tower. Those from `find_blocks` never are, but a user may name any."""
    in_towers = {module for tower in towers(model).values() for module in tower.modules()}
    return [block for block in blocks if block not in in_towers]


def frozen_tower_weights(model: nn.Module) -> set[Tensor]:
    """Returns the weights that are not sharded, since that would save nothing.

    As a part of the root unit they would be gathered for the whole of every step, even for a batch of text.
    """
    return {weight for weight in tower_weights(model) if not weight.requires_grad}


def make_backward_reach(first_block: nn.Module, model: nn.Module, patches: Patches) -> None:
    """Gives the input of the language model's first block a gradient in every micro-batch, if a tower trains.

    With frozen embeddings, as under LoRA, that input otherwise has a gradient only on a rank that has images. That rank
    would go backward through other blocks than the rest, or reduce the first block's gradients at another time.
    """
    if not any(weight.requires_grad for weight in tower_weights(model)):
        return

    @torch.compiler.disable
    def require_gradient(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, *others = tensors_in((args, kwargs))
        if hidden.requires_grad or not torch.is_grad_enabled():
            return None
        # The copy is no leaf, so the block may change it in place.
        return with_tensors((args, kwargs), [hidden.detach().requires_grad_().clone(), *others])

    patches.enter_context(first_block.register_forward_pre_hook(require_gradient, with_kwargs=True, prepend=True))
