"""Splits a fine-tune's batch by its tokens, so that memory follows the records' real lengths.

The records are sorted by length, and a micro-batch takes them until its rows times its longest record would pass the
budget. Each micro-batch is then trimmed to its own longest record. A record past the budget runs alone. The budget is
a rough one, since tracing the model would cost seconds for each shape, and it is halved if a step runs out of memory.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from optforge.interface import IGNORE
from optforge.kernels.sizes import rounded_up
from optforge.recipe.recipe import Recipe

_ACTIVATIONS_ON_A_CPU = 2**31  # bytes; larger micro-batches are no faster there
_SHARE_OF_FREE_MEMORY = 0.6
_BYTES_OF_A_TRAINED_WEIGHT = 16  # with its gradient and Adam's two moments
_MOST_ACTIVE_EXPERTS = 8
_FEWEST_TOKENS = 256


class TokenBudget:
    """The most tokens in a micro-batch. It is the `Sizer` of a run that splits by tokens."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.last: int | None = None  # the most records in a micro-batch of the latest batch

    def __call__(self, inputs: Any, target: Any) -> int:
        return self.tokens

    def halve(self, inputs: Any, target: Any) -> bool:
        if self.last == 1:
            return False
        lengths = _lengths(inputs, target)
        self.tokens = min(self.tokens, len(lengths) * max(lengths)) // 2
        warnings.warn(f"The step ran out of memory, and is redone with {self.tokens:,} tokens at a time.", stacklevel=2)
        return True


class SplitByTokens:
    """A `split_fn` for the command line's batches of text, which are on the host and padded on the right."""

    def __init__(self, tokens: int) -> None:
        self.budget = TokenBudget(tokens)

    def __call__(self, inputs: Any, target: Any, tokens: int) -> list[tuple[Any, Any]]:
        lengths = _lengths(inputs, target)
        groups: list[list[int]] = []
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= tokens:
                groups[-1].append(row)
            else:
                groups.append([row])
        self.budget.last = max(map(len, groups))
        return [_part(inputs, target, rows, rounded_up(lengths[rows[0]])) for rows in groups]


def gpu_bytes_of(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def tokens_that_fit(model: nn.Module, recipe: Recipe, gpu_bytes: int | None, ranks: int) -> int:
    """A power of two that follows from the sizes alone, so that every rank and every resumed job finds the same.

    A token is taken to keep the input and the output of each matrix for the backward pass.
    """
    weights = list(model.parameters())
    elements = 0
    for weight in weights:
        if weight.ndim >= 2:
            experts = min(len(weight), _MOST_ACTIVE_EXPERTS) if weight.ndim == 3 else 1
            elements += experts * sum(weight.shape[-2:])
    bytes_a_token = max(1, elements) * (2 if recipe.precision.in_half else 4)

    if gpu_bytes is None:
        room = float(_ACTIVATIONS_ON_A_CPU)
    else:
        trained = _BYTES_OF_A_TRAINED_WEIGHT * sum(weight.numel() for weight in weights if weight.requires_grad)
        frozen = sum(
            weight.numel() * (1 if recipe.quantization.is_on else weight.element_size())
            for weight in weights
            if not weight.requires_grad
        )
        model_parallel_size = ranks if recipe.sharding.gathers_weights else recipe.tensor_parallel
        room = _SHARE_OF_FREE_MEMORY * (gpu_bytes - (trained + frozen) / model_parallel_size)
    tokens = max(_FEWEST_TOKENS, int(room / bytes_a_token))
    return 1 << (tokens.bit_length() - 1)


def _lengths(inputs: Any, target: Any) -> list[int]:
    """Of each row. A causal model's row has no mask, and nothing after its last label counts."""
    if isinstance(inputs, Mapping) and "attention_mask" in inputs:
        return inputs["attention_mask"].sum(1).tolist()
    rows, width = target.shape
    if isinstance(inputs, Mapping):  # packed rows
        return [width] * rows
    return ((target != IGNORE) * torch.arange(1, width + 1)).amax(1).clamp(min=1).tolist()


def _part(inputs: Any, target: Any, rows: list[int], width: int) -> tuple[Any, Any]:
    def taken(tensor: Tensor, is_trimmed: bool = True) -> Tensor:
        part = tensor[rows, :width] if is_trimmed and tensor.ndim == 2 else tensor[rows]
        return part.pin_memory() if tensor.is_pinned() else part  # or its copy to the GPU would wait

    if isinstance(inputs, Mapping):  # a seq2seq model's labels have a length of their own
        own_inputs: Any = {name: taken(tensor, is_trimmed=name != "labels") for name, tensor in inputs.items()}
    else:
        own_inputs = taken(inputs)
    return own_inputs, None if target is None else taken(target)
