"""Replaces the functions with which transformers reads a batch on the host while it builds an attention mask.

masks.py says why. The names here are transformers' internals, and tests/techniques/test_masks.py covers each.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optforge.runtime.devices import runs_as_gpu
from optforge.techniques.huggingface import pretrained_model_class
from optforge.techniques.patches import Patches

_MASKING_UTILS = "transformers.masking_utils"
_PADDING_WARNING = "warn_if_padding_and_no_attention_mask"


def has_masking_utils() -> bool:
    """Whether the module that builds the masks is loaded. If it is not, no model in this process uses it."""
    return _MASKING_UTILS in sys.modules


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Makes transformers take the paths that it takes inside a CUDA graph's capture, as a warm-up has to."""
    import_utils = sys.modules.get("transformers.utils.import_utils")
    with Patches() as patches:
        if import_utils is not None:
            patches.set_attribute(import_utils, "is_cuda_stream_capturing", lambda: True)
        yield


class MaskingPatches:
    """The replacements for one model. They are made once, since compiled code is guarded on their identity.

    Args:
        needs_no_mask: Whether the attention kernel takes no mask on a GPU.
        is_plain: Tells whether a padding mask is known to be all ones.
        positions_are_plain: Tells whether the running model's positions are known to count up by one.
    """

    def __init__(
        self, needs_no_mask: bool, is_plain: Callable[[Any], bool], positions_are_plain: Callable[[], bool]
    ) -> None:
        self._needs_no_mask = needs_no_mask
        self._is_plain = is_plain
        self._positions_are_plain = positions_are_plain
        self._masking_utils = sys.modules[_MASKING_UTILS]
        self._model_class = pretrained_model_class()
        # This check reads the tokens on the host only to warn the user, for which the first call is enough.
        self._padding_warning = _first_time_only(getattr(self._model_class, _PADDING_WARNING))

        # Each wrapper gets the function that it replaces as its first argument.
        wrappers: dict[str, Callable[..., Any]] = {
            "is_tracing": self._is_tracing,
            "find_packed_sequence_indices": self._find_packed_sequences,
            "_preprocess_mask_arguments": self._preprocess_arguments,
        }
        self._replacements = {
            name: functools.partial(wrapper, getattr(self._masking_utils, name)) for name, wrapper in wrappers.items()
        }

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Puts the replacements into transformers, for the whole process."""
        mask_makers = self._masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        with Patches() as patches:
            for name, replacement in self._replacements.items():
                patches.set_attribute(self._masking_utils, name, replacement)
            if mask_makers["eager"] is self._masking_utils.eager_mask:
                # An entry that is set on this registry hides the built-in one, and deleting it brings that back.
                mask_makers["eager"] = _eager_mask
                patches.callback(mask_makers.__delitem__, "eager")
            patches.set_attribute(self._model_class, _PADDING_WARNING, self._padding_warning)
            yield

    def _is_tracing(self, original: Callable[..., bool], tensor: Tensor | None = None) -> bool:
        """transformers asks this before it reads `tensor`. If the answer is yes, it builds the dense mask instead."""
        if tensor is None:
            return False
        if self._needs_no_mask and runs_as_gpu(tensor):
            # CUDA's flash kernel takes no mask, so there a wait is better than a refusal.
            return original(tensor)
        return True

    def _find_packed_sequences(self, original: Callable[..., Tensor | None], position_ids: Tensor) -> Tensor | None:
        """Answers that no row packs several sequences, if that is known."""
        if self._positions_are_plain():
            return None
        return original(position_ids)

    def _preprocess_arguments(
        self, original: Callable[..., Any], config: Any, embeds: Tensor, mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Drops a padding mask that is all ones.

        It is dropped from the result and not from the arguments, since a mask also turns off the search for packed
        sequences.
        """
        is_final, prepared_mask, *rest = original(config, embeds, mask, *args, **kwargs)
        if not is_final and self._is_plain(mask):
            prepared_mask = None
        return is_final, prepared_mask, *rest


def _eager_mask(dtype: torch.dtype = torch.float32, **settings: Any) -> Tensor | None:
    """Returns the same additive mask as transformers' `eager_mask`.

    That one copies its zero from the host, which waits for the GPU and cannot be captured.
    """
    settings["allow_is_causal_skip"] = False
    allowed = sys.modules[_MASKING_UTILS].sdpa_mask(**settings)
    if allowed is None:
        return None
    return torch.where(allowed, allowed.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _first_time_only(check: Callable[..., None]) -> Callable[..., None]:
    has_run = False

    def once(*args: Any, **kwargs: Any) -> None:
        nonlocal has_run
        if torch.compiler.is_compiling() or has_run:
            return
        has_run = True
        check(*args, **kwargs)

    return once
