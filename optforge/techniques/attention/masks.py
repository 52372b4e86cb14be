"""Keeps a transformers model from waiting for the GPU to find out which attention mask it needs.

At every call, transformers reads the padding mask and the positions on the host, to see whether the kernel's own causal
mask will do. That read waits for the GPU. Here the answer is known beforehand: either the model numbers the positions
itself, or the batch was looked at while it was still on the host. Whatever is not known gets the dense mask, which is
right for any values.

An input is *plain* if it asks for no mask:

    attention_mask  [[1, 1, 1, 1]] is plain, and [[1, 1, 1, 0]] is not, since it has padding.
    position_ids    [[0, 1, 2, 3]] is plain, and [[0, 1, 0, 1]] is not, since it packs two sequences.

This file keeps track of which inputs are plain. private_masking.py makes transformers ask it.
"""

import enum
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from optforge.runtime import private
from optforge.techniques.attention.private_masking import MaskingPatches, has_masking_utils
from optforge.techniques.huggingface import longest_unscaled_input, pretrained_parts
from optforge.techniques.patches import Forward, Patches, forward_of

# An input is plain if its test is true for every element.
_TESTS_OF_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "attention_mask": lambda mask: mask != 0,
    "position_ids": lambda positions: positions.diff() == 1,
}


class _Positions(enum.Enum):
    """What the host knows of the positions in one call of a transformers model."""

    FROM_ZERO = enum.auto()  # The model numbers them itself, and has no cache.
    PLAIN = enum.auto()  # They count up by one, from a start that the host does not know.
    UNKNOWN = enum.auto()


class _PlainInput(NamedTuple):
    tensor: Tensor
    version: int  # The tensor is known to be plain only until it is changed in place.


# This state is process-wide, like the functions of transformers that it informs.
_patched_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_assumed_names: list[frozenset[str]] = []  # A stack, with one entry for each open `assuming_plain`.
_plain_inputs: list[_PlainInput] = []  # Those of the running micro-batch.
_running_positions: list[_Positions] = []  # A stack, with one entry for each transformers model that is running.


def avoid_mask_reads(model: nn.Module, needs_no_mask: bool, patches: Patches) -> None:
    """Patches the transformers models in `model`, if it has any.

    `needs_no_mask` says that the attention kernel takes no mask on a GPU, so that the dense mask is no way out.
    """
    parts = pretrained_parts(model)
    if not parts or not has_masking_utils():
        return
    _patched_models.add(model)
    patches.callback(_patched_models.discard, model)

    for part in parts:
        parameter_names = list(inspect.signature(part.forward).parameters)
        enter_part = functools.partial(_enter_part, parameter_names)
        patches.enter_context(part.register_forward_pre_hook(enter_part, with_kwargs=True))
        patches.enter_context(part.register_forward_hook(_leave_part, always_call=True))
    for module in model.modules():
        longest = longest_unscaled_input(module)
        if longest:
            patches.set_forward(module, _without_length_check(module, longest))

    masking = MaskingPatches(needs_no_mask, _is_plain, _positions_are_plain)
    patches.scopes.append(_leaving_interrupted_parts)
    patches.scopes.append(masking.in_place)


def plain_names(model: nn.Module, inputs: Any) -> frozenset[str]:
    """Returns the names of a batch's plain entries. It reads only tensors that are on the host."""
    if model not in _patched_models or not isinstance(inputs, Mapping):
        return frozenset()
    if _assumed_names:
        return _assumed_names[-1]
    names = set()
    for name, test in _TESTS_OF_PLAIN.items():
        tensor = inputs.get(name)
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.ndim != 2:
            continue
        # NumPy can only view host memory, so this can never wait for a GPU.
        if np.from_dlpack(test(tensor)).all():
            names.add(name)
    return frozenset(names)


@contextmanager
def assuming_plain(names: frozenset[str]) -> Iterator[None]:
    """Makes `plain_names` return `names`, for a batch that goes to the device before it is split into micro-batches."""
    _assumed_names.append(names)
    try:
        yield
    finally:
        _assumed_names.pop()


@contextmanager
def known_masks(model: nn.Module, inputs: Any, placed: Any) -> Iterator[None]:
    """Marks the plain entries of a micro-batch while `model` runs on it. `placed` is `inputs` on the device."""
    count_before = len(_plain_inputs)
    for name in plain_names(model, inputs):
        tensor = placed[name]
        if not tensor.is_inference():  # An inference tensor has no version.
            _plain_inputs.append(_PlainInput(tensor, private.version(tensor)))
    try:
        yield
    finally:
        del _plain_inputs[count_before:]


def _is_plain(tensor: Any) -> bool:
    """Whether this is one of the running micro-batch's plain inputs, unchanged."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return False
    for known in _plain_inputs:
        if _is_same_view(known.tensor, tensor) and private.version(known.tensor) == known.version:
            return True
    return False


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    """A model may pass on a view of its input, so two tensors are compared by the memory that they show."""
    return one.data_ptr() == other.data_ptr() and one.shape == other.shape and one.stride() == other.stride()


def _positions_are_plain() -> bool:
    return bool(_running_positions) and _running_positions[-1] is not _Positions.UNKNOWN


def _enter_part(parameter_names: list[str], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The hook before a transformers model runs. It notes what is known of the positions that it gets."""
    given = {**dict(zip(parameter_names, args, strict=False)), **kwargs}
    positions = given.get("position_ids")
    # The last parameter may be a `*args`, which could hold the positions under no name.
    all_have_names = len(args) <= max(1, len(parameter_names) - 1)
    if positions is None and all_have_names:
        known = _Positions.FROM_ZERO if given.get("past_key_values") is None else _Positions.PLAIN
    else:
        known = _Positions.PLAIN if _is_plain(positions) else _Positions.UNKNOWN
    _running_positions.append(known)


def _leave_part(*_: Any) -> None:
    del _running_positions[-1:]


@contextmanager
def _leaving_interrupted_parts() -> Iterator[None]:
    """Drops what `_enter_part` has noted, since torch does not call `_leave_part` after a KeyboardInterrupt."""
    depth = len(_running_positions)
    try:
        yield
    finally:
        del _running_positions[depth:]


def _without_length_check(module: nn.Module, longest: int) -> Forward:
    """Returns a forward method for a rotary embedding that rescales itself for inputs longer than `longest`.

    Such an embedding reads the last position on the host at every call. That changes nothing in a short call that
    follows another short one, so there the read is skipped.
    """
    checked = forward_of(module)
    unchecked = torch.no_grad()(inspect.unwrap(type(module).forward))
    was_short = False

    def forward(module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal was_short
        starts_at_zero = bool(_running_positions) and _running_positions[-1] is _Positions.FROM_ZERO
        is_short = starts_at_zero and position_ids.shape[-1] <= longest
        chosen = unchecked if is_short and was_short else checked
        was_short = is_short
        return chosen(module, x, position_ids, *args, **kwargs)

    return forward
