"""Keeps a transformers model from waiting for the GPU to find out which attention mask it needs.

transformers reads the padding mask and the positions on the host at every call, to see whether the kernel's own causal
mask will do. Here that is known beforehand: the model numbers the positions itself, or the batch was looked at while it
was still on the host. What is not known gets the dense mask, which is right for any values.

A tensor is *plain* if it asks for no mask: an attention_mask of ones, or position_ids that count up by one.
The names that are replaced are transformers' internals; tests/techniques/test_masks.py covers each.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optforge.runtime import private
from optforge.runtime.devices import runs_as_gpu
from optforge.techniques.huggingface import pretrained_parts
from optforge.techniques.patches import Patches, forward_of

_PLAIN_PLACES: dict[str, Callable[[Tensor], Tensor]] = {
    "attention_mask": lambda mask: mask != 0,
    "position_ids": lambda positions: positions.diff() == 1,
}

# Process-wide, like the functions that they inform.
_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_assumed: list[frozenset[str]] = []
_plain: list[tuple[Tensor, int]] = []  # of the running micro-batch, with their versions
_positions: list[str] = []  # of each transformers model that is running: "own", "plain" or "unknown"


def avoid_mask_reads(model: nn.Module, needs_no_mask: bool, patches: Patches) -> None:
    parts = pretrained_parts(model)
    if not parts or "transformers.masking_utils" not in sys.modules:
        return
    _models.add(model)
    patches.callback(_models.discard, model)
    for part in parts:
        names = list(inspect.signature(part.forward).parameters)
        entering = functools.partial(_enter_part, names)
        patches.enter_context(part.register_forward_pre_hook(entering, with_kwargs=True))
        patches.enter_context(part.register_forward_hook(_leave_part, always_call=True))
    for module in model.modules():
        if limit := _fixed_rotary_length(module):
            patches.set_forward(module, _without_rotary_check(module, limit))
    patches.scopes.append(_Replacements(needs_no_mask).in_place)


def plain_names(model: nn.Module, inputs: Any) -> frozenset[str]:
    """Which of a batch's entries are plain. Only tensors on the host are read."""
    if model not in _models or not isinstance(inputs, Mapping):
        return frozenset()
    if _assumed:
        return _assumed[-1]
    return frozenset(
        name
        for name, places in _PLAIN_PLACES.items()
        if type(tensor := inputs.get(name)) is Tensor and tensor.is_cpu and tensor.ndim == 2
        if np.from_dlpack(places(tensor)).all()  # it can only view host memory, so it can never wait for a GPU
    )


@contextmanager
def assuming_plain(names: frozenset[str]) -> Iterator[None]:
    """For a batch that is moved to the device whole, before it is cut into micro-batches."""
    _assumed.append(names)
    try:
        yield
    finally:
        _assumed.pop()


@contextmanager
def known_masks(model: nn.Module, inputs: Any, placed: Any) -> Iterator[None]:
    """While `model` runs on `placed`, which is `inputs` on the device."""
    before = len(_plain)
    tensors = [placed[name] for name in plain_names(model, inputs)]
    _plain.extend((tensor, private.version(tensor)) for tensor in tensors if not tensor.is_inference())
    try:
        yield
    finally:
        del _plain[before:]


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """transformers takes other paths inside a capture, so a warm-up has to take them too."""
    module = sys.modules.get("transformers.utils.import_utils")
    with Patches() as patches:
        if module is not None:
            patches.set_attribute(module, "is_cuda_stream_capturing", lambda: True)
        yield


def _is_plain(tensor: Any) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return False
    return any(_place(known) == _place(tensor) and private.version(known) == version for known, version in _plain)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()  # a model may pass on a view


def _enter_part(names: list[str], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    positions = given.get("position_ids")
    if positions is None and len(args) <= max(1, len(names) - 1):  # further ones may have gone to a *args
        _positions.append("own" if given.get("past_key_values") is None else "plain")
    else:
        _positions.append("plain" if _is_plain(positions) else "unknown")


def _leave_part(*_: Any) -> None:
    del _positions[-1:]


class _Replacements:
    def __init__(self, needs_no_mask: bool) -> None:
        self.masking: Any = sys.modules["transformers.masking_utils"]
        self.pretrained = sys.modules["transformers.modeling_utils"].PreTrainedModel
        self.warn = _first_time_only(self.pretrained.warn_if_padding_and_no_attention_mask)
        self.needs_no_mask = needs_no_mask
        wrappers: dict[str, Callable[..., Any]] = {
            "is_tracing": self._is_tracing,
            "find_packed_sequence_indices": _find_packed,
            "_preprocess_mask_arguments": _preprocess,
        }
        originals = {name: getattr(self.masking, name) for name in wrappers}
        self.functions = {name: functools.partial(wrappers[name], original) for name, original in originals.items()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        makers = self.masking.ALL_MASK_ATTENTION_FUNCTIONS
        with Patches() as patches:
            patches.callback(_positions.__delitem__, slice(len(_positions), None))  # an interrupt skips the hooks
            for name, function in self.functions.items():
                patches.set_attribute(self.masking, name, function)
            if makers["eager"] is self.masking.eager_mask:
                makers["eager"] = _eager_mask
                patches.callback(makers.__delitem__, "eager")
            patches.set_attribute(self.pretrained, "warn_if_padding_and_no_attention_mask", self.warn)
            yield

    def _is_tracing(self, original: Callable[..., bool], tensor: Tensor | None = None) -> bool:
        """transformers asks this before it reads `tensor`, and builds the dense mask if told yes."""
        if tensor is None:
            return False
        # CUDA's flash kernel takes no mask, so there a wait is better than a refusal.
        return original(tensor) if self.needs_no_mask and runs_as_gpu(tensor) else True


def _find_packed(original: Callable[..., Any], position_ids: Tensor) -> Tensor | None:
    return None if _positions and _positions[-1] != "unknown" else original(position_ids)


def _preprocess(original: Callable[..., Any], config: Any, embeds: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """The mask is dropped only afterwards, since passing one also turns off the search for packed sequences."""
    is_final, prepared, *rest = original(config, embeds, mask, *args, **kwargs)
    return is_final, None if not is_final and _is_plain(mask) else prepared, *rest


def _eager_mask(dtype: torch.dtype = torch.float32, **settings: Any) -> Tensor | None:
    """As transformers' own, whose zero is copied from the host: that waits, and cannot be captured."""
    allowed = sys.modules["transformers.masking_utils"].sdpa_mask(**{**settings, "allow_is_causal_skip": False})
    return None if allowed is None else torch.where(allowed, allowed.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _first_time_only(check: Callable[..., None]) -> Callable[..., None]:
    pending = [check]

    def once(*args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and pending:
            pending.pop()(*args, **kwargs)

    return once


def _fixed_rotary_length(module: Any) -> int | None:
    """For a rotary embedding that rescales itself for long inputs: the longest input that it leaves alone."""
    kind = getattr(module, "rope_type", None)
    if not isinstance(kind, str) or not hasattr(type(module).forward, "__wrapped__"):
        return None
    if kind == "longrope":
        return getattr(module.config, "rope_parameters", {}).get("original_max_position_embeddings")
    return module.original_max_seq_len - 1 if "dynamic" in kind else None


def _without_rotary_check(module: nn.Module, limit: int) -> Callable[..., Any]:
    """Such an embedding reads the last position at every call. One short call after another changes nothing."""
    checked, unchecked = forward_of(module), torch.no_grad()(inspect.unwrap(type(module).forward))
    was_short = False

    def forward(module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal was_short
        is_short = _positions[-1:] == ["own"] and position_ids.shape[-1] <= limit
        chosen, was_short = unchecked if is_short and was_short else checked, is_short
        return chosen(module, x, position_ids, *args, **kwargs)

    return forward
