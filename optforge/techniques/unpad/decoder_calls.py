"""Chooses how each call of the decoder runs, from the batch that the host has read and the arguments that arrive.

In the order of preference:

1. With varlen attention, as one row without its padding or as packed rows (rows.py).
2. With the records apart, if the decoder cannot share a row among records.
3. As it was given. Full rows still get varlen attention if that saves a dense mask.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from optforge.interface import IGNORE
from optforge.runtime.scattered import gathered
from optforge.runtime.trees import tensors_in
from optforge.techniques.hooks import users_hook
from optforge.techniques.huggingface import longest_unscaled_input
from optforge.techniques.mixers.mixers import Mixers
from optforge.techniques.technique import Transformed
from optforge.techniques.unpad.host_batch import HostBatch, has_cache, without_cache, without_empty_cache
from optforge.techniques.unpad.obstacles import Obstacles
from optforge.techniques.unpad.packed_batches import refusal_of_packing
from optforge.techniques.unpad.padding_reads import PaddingReads
from optforge.techniques.unpad.rows import Apart, Form, Full, Packed, Padded, Rows, record_lengths
from optforge.techniques.unpad.shared_prefixes import SharedPrefixes
from optforge.techniques.unpad.varlen_masks import deferred_masks_in, with_masks_made

Forward = Callable[..., Any]
Arguments = dict[str, Any]

_FULL_ENOUGH = 0.9  # Packed rows with a larger share of real tokens keep their shape.


class DecoderCalls:
    """Runs the calls of one model's decoder.

    Args:
        target: The model and its recipe.
        obstacles: What they have against varlen attention. It has to have a decoder.
    """

    def __init__(self, target: Transformed, obstacles: Obstacles) -> None:
        assert obstacles.decoder is not None and obstacles.parity_check is not None
        self._target = target
        self._obstacles = obstacles
        self._decoder = obstacles.decoder
        self._parity_check = obstacles.parity_check
        self._is_on = bool(target.recipe.fusion.unpad)
        self._modules = list(target.model.modules())
        self._longest_unscaled_inputs = list(filter(None, map(longest_unscaled_input, self._modules)))
        self._padding_reads = PaddingReads()
        self._mixers: Mixers | None = None

    def run(self, batch: HostBatch, forward: Forward, arguments: Arguments) -> Any:
        """Returns `forward(**arguments)`, which is the decoder's, at every position that the loss may read."""
        if batch.has_packed_rows:
            arguments = self._for_packed_rows(batch, arguments)
        rows = self._choose_rows(batch, arguments)
        is_shared = batch.shared_lengths is not None and self._can_share(rows, arguments)
        if rows is None:
            return self._run_as_given(batch, forward, arguments)
        if isinstance(rows, Packed):
            self._target.note_fusion("unpad")
            return self._run_rows(self._without_row_ends(batch, rows) or rows, forward, arguments)

        if not batch.reads_only_labelled:
            loss_reads_padding = self._padding_reads.loss_reads(rows.form)
            if loss_reads_padding is None:
                output = self._run_as_given(batch, forward, arguments)
                return self._watch_gradients(rows, output) if batch.has_data else output
            if loss_reads_padding:
                self._obstacles.latest = "the loss reads the outputs at the padding"
                return self._run_as_given(batch, forward, arguments)

        self._target.note_fusion("unpad")
        batch.computed_tokens = int(rows.computed.sum())
        batch.is_in_one_row = True
        if reason := self._obstacles.to_varlen(rows.form, rows.longest):
            return self._run_apart(Apart.of_padded(rows), reason, forward, arguments)
        if is_shared and batch.shared_lengths is not None:
            self._target.note_fusion("shared_prefixes")
            return self._run_rows(SharedPrefixes(rows, batch.shared_lengths), forward, arguments)
        return self._run_rows(rows, forward, arguments)

    def _for_packed_rows(self, batch: HostBatch, arguments: Arguments) -> Arguments:
        """transformers keeps packed records apart only if it gets their positions, and no cache."""
        if batch.deferral is not None:  # The model around the decoder may have dropped the one, or made the other.
            arguments = {"position_ids": batch.inputs["position_ids"].tensor} | without_empty_cache(arguments)
        return arguments if has_cache(arguments) else arguments | self._decoder.without_cache

    # The choice.

    def _choose_rows(self, batch: HostBatch, arguments: Arguments) -> Padded | Packed | None:
        """Returns the rows that this call can run on, or None if it has to run as it was given, or may as well."""
        if batch.packed is None and not batch.has_padding and batch.shared_lengths is None:
            return None
        if not batch.describes(arguments):
            self._obstacles.latest = "the model's decoder gets a cache, or other inputs than the batch's"
            return None
        if self._returns_attention_weights(arguments):
            self._obstacles.latest = "output_attentions asks for attention weights, which varlen attention never holds"
            return None
        if batch.packed is not None:
            if not self._obstacles.allow_varlen("packed", 0, _has_spans(arguments)):
                return None
            positions = batch.host_positions
            return replace(
                batch.packed, lengths=None if positions is None else tuple(record_lengths(positions).tolist())
            )
        if batch.has_packed_rows or batch.real is None or not self._is_on:
            return None

        if hook := users_hook(self._modules):
            self._obstacles.latest = f"the hook {hook} has to see the batch in its own shape"
            return None
        if "attention_mask" not in batch.inputs and not batch.is_scored_by_run:
            return None  # The padding was inferred from the labels, and the user's own loop may read any output.

        rows = Padded(batch.real)
        if rows.form == "left" and self._obstacles.to_varlen("left", rows.longest):
            rows = Padded(batch.real, runs_leading_pads=False)
        if reason := self._why_padded(batch, rows, arguments):
            self._obstacles.latest = reason
            return None
        return rows

    def _without_row_ends(self, batch: HostBatch, packed: Packed) -> Padded | None:
        """Returns packed rows without the padding at their ends, if that saves enough and their shape may vary."""
        recipe = self._target.recipe
        if batch.real is None or batch.labelled is None or batch.host_positions is None:
            return None
        if not batch.has_padding or batch.real.mean() > _FULL_ENOUGH or not batch.reads_only_labelled:
            return None
        if recipe.compile_mode.is_on or users_hook(self._modules) or (batch.labelled & ~batch.real).any():
            return None
        rows = Padded(batch.real, packed_positions=batch.host_positions)
        if rows.form != "right" or self._obstacles.to_varlen("right", packed.longest):
            return None
        batch.is_in_one_row = True
        return rows

    def _why_padded(self, batch: HostBatch, rows: Padded, arguments: Arguments) -> str | None:
        if rows.has_holes:
            return "an attention mask has padding between its tokens"
        reason = self._obstacles.to_varlen(rows.form, rows.longest, _has_spans(arguments))
        is_up_to_model = reason is not None and self._obstacles.is_model_at_fault(rows.form)
        if reason is not None and not (is_up_to_model and self._can_run_apart(batch, rows.form, arguments)):
            return reason
        if batch.labelled is None or not (batch.labelled & ~rows.computed).any():
            return None
        if (batch.labelled & ~rows.real & ~rows.leading_pads).any():
            return f"padding has labels; set them to {IGNORE}"
        return "a record's first token is predicted from the padding on its left; pad on the right"

    def _can_share(self, rows: Padded | Packed | None, arguments: Arguments) -> bool:
        """Returns whether the batch's shared prefixes can be computed once, and notes the reason if they cannot."""
        if not isinstance(rows, Padded) or rows.form != "right" or _has_spans(arguments):
            reason: object = self._obstacles.latest or "the batch is not unpadded"
        elif any(limit < rows.longest for limit in self._longest_unscaled_inputs):
            reason = "its rotary scaling depends on the length of each row"
        else:
            reason = self._obstacles.to_varlen("right", rows.longest)
            reason = reason or self._parity_check.mismatch_with_shared_prefixes()
        if reason:
            self._target.note_not_fused("shared_prefixes", f"a prompt is computed for each answer, since {reason}")
        return not reason

    def _can_run_apart(self, batch: HostBatch, form: Form, arguments: Arguments) -> bool:
        has_lists = any(tensors_in(value) for value in arguments.values() if isinstance(value, list | tuple))
        if has_lists or _has_spans(arguments) or not batch.describes(arguments):
            return False
        if form != "packed" and deferred_masks_in(arguments.get("attention_mask")):
            return False
        return self._obstacles.allow_records_apart(form)

    def _takes_full_rows(self, batch: HostBatch, arguments: Arguments) -> bool:
        length = batch.shape[1]
        if not batch.is_full or not (self._decoder.makes_dense_mask(length) or _has_deferred_spans(arguments)):
            return False
        if not batch.describes(arguments) or self._returns_attention_weights(arguments):
            return False
        if self._decoder.attention == "eager" and users_hook(self._modules):  # It may read the attention weights.
            return False
        return self._obstacles.to_varlen("full", length, _has_spans(arguments)) is None

    def _returns_attention_weights(self, arguments: Arguments) -> bool:
        config = getattr(self._decoder.module, "config", None)
        return bool(arguments.get("output_attentions", getattr(config, "output_attentions", False)))

    # The ways to run.

    def _run_rows(self, rows: Rows | SharedPrefixes, forward: Forward, arguments: Arguments) -> Any:
        if self._mixers is None and self._parity_check.mixers:
            self._mixers = Mixers(self._decoder.module, self._target.patches)
            self._mixers.keep_apart(self._parity_check.mixers)
        callee = self._parity_check.callee(self._decoder, forward, self._mixers)
        return rows.call(callee, without_cache(arguments) | self._decoder.without_cache)

    def _run_apart(self, rows: Apart, why_no_varlen: str | None, forward: Forward, arguments: Arguments) -> Any:
        if self._is_on:
            self._target.note_fusion("unpad")
            self._target.note_not_fused("varlen_attention", f"the decoder gets its records apart, as {why_no_varlen}")
        return self._run_rows(rows, forward, arguments)

    def _run_as_given(self, batch: HostBatch, forward: Forward, arguments: Arguments) -> Any:
        if self._takes_full_rows(batch, arguments):
            self._target.note_fusion("varlen_attention")
            return self._run_rows(Full(batch.shape[1]), forward, arguments)

        if batch.has_packed_rows:
            without_mask = {name: value for name, value in arguments.items() if name != "attention_mask"}
            if self._parity_check.mismatch_when_packed() or has_cache(arguments):
                if batch.host_positions is None or not self._can_run_apart(batch, "packed", arguments):
                    raise refusal_of_packing(self._obstacles)
                why_no_varlen = self._obstacles.latest
                self._obstacles.latest = None  # No padding is computed.
                batch.is_in_one_row = True
                return self._run_apart(Apart.of_packed(batch.host_positions), why_no_varlen, forward, without_mask)
            # With a mask, transformers would not look for the records. A deferred one is made without it.
            if not deferred_masks_in(arguments.get("attention_mask")):
                arguments = without_mask

        decode = functools.partial(forward, **with_masks_made(arguments))
        return decode() if self._mixers is None else self._mixers.call(decode, None)

    def _watch_gradients(self, rows: Padded, output: Any) -> Any:
        output = gathered(output)  # No gradient comes through a stand-in, so a hook on one would never run.
        has_gradients = self._padding_reads.watch(rows, output)
        if not has_gradients and torch.is_grad_enabled():
            reason = "no gradient reaches the decoder, so nothing shows whether the loss reads the padding"
            self._obstacles.latest = reason
        return output


def _has_deferred_spans(arguments: Arguments) -> bool:
    masks = deferred_masks_in(arguments.get("attention_mask"))
    return any(mask.pattern is not None and mask.pattern.groups is not None for mask in masks)


def _has_spans(arguments: Arguments) -> bool:
    """Whether some tokens may see each other both ways. A decoder may make such spans itself, from token types."""
    return _has_deferred_spans(arguments) or "token_type_ids" in arguments
