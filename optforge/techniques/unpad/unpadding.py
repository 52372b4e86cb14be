"""fusion.unpad: decides for each micro-batch whether its decoder runs with varlen attention.

A padded batch then computes no padding, and a packed batch needs no dense mask. rows.py shows how. This must not change
the training, so all of these have to hold:

- The model gives the same outputs that way. parity.py tries that on a copy.
- The GPU's kernel is right (kernel_checks.py).
- The loss reads no output at the padding. For a known loss, that follows from the labels. Any other loss gets one
  padded micro-batch, and its gradient is watched (padding_reads.py).
- The decoder is called on the very batch that the host has seen (host_batch.py), and no hook of the user's looks on.

Otherwise the batch runs as it was given, and `run.applied["ran_padded"]` says why.

The decision takes two steps. `Unpadding.running` reads the micro-batch on the host before the model is called. Then
`Unpadding.decode`, which wraps the decoder, sees the arguments that really arrive, and chooses. `Unpadding.call_model`
lies between the two, since the decoder of a multimodal model gets embeddings and not the batch's own tensors.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from optforge.interface import IGNORE
from optforge.runtime import private
from optforge.runtime.scattered import gathered
from optforge.runtime.trees import tensors_in
from optforge.runtime.world import tracing_alone
from optforge.techniques.attention.private_mask_making import making_masks
from optforge.techniques.hooks import users_hook
from optforge.techniques.huggingface import causal_part, longest_unscaled_input, pretrained_parts
from optforge.techniques.mixers.mixers import Mixers
from optforge.techniques.patches import Patches, forward_of
from optforge.techniques.technique import Technique, Transformed
from optforge.techniques.unpad.decoder import decoder_of, decoder_of_classifier
from optforge.techniques.unpad.host_batch import DeviceInput, HostBatch, decoder_inputs, has_cache, read_on_host
from optforge.techniques.unpad.obstacles import Obstacles
from optforge.techniques.unpad.packed_batches import PackedBatches
from optforge.techniques.unpad.padding_reads import PaddingReads
from optforge.techniques.unpad.parity import UnpadParityCheck
from optforge.techniques.unpad.rows import Apart, Callee, Form, Full, Packed, Padded, Rows, record_lengths
from optforge.techniques.unpad.shared_prefixes import SharedPrefixes, shared_lengths
from optforge.techniques.unpad.varlen_masks import MaskDeferral, deferred_masks_in, with_masks_made

_BATCH_IS_ON_GPU = "the batch is on the GPU, where reading it would wait; pass it on the host"


class _Labels(NamedTuple):
    labelled: np.ndarray | None  # (batch, length), true for the positions whose outputs have a label
    has_known_loss: bool  # whether the loss is known to read no other position


class Unpadding:
    """Owns one run's unpadding. Make it before any technique changes the model, since it copies the decoder.

    It exists with `fusion.unpad` off too: packed records still have to be kept apart, and the vocabulary loss and
    rotary scaling ask it about the running micro-batch.

    Attributes:
        batch: What the host knows of the running micro-batch. It is None outside `running`.
        ran_padded: The latest reason for which a batch could not use varlen attention.
    """

    def __init__(self, target: Transformed) -> None:
        self.target = target
        self.is_on = bool(target.recipe.fusion.unpad)
        self.decoder = decoder_of(target.model) or decoder_of_classifier(target.model)
        self.parity_check = None if self.decoder is None else UnpadParityCheck(self.decoder)
        self.batch: HostBatch | None = None
        self.ran_padded: str | None = None

        causal_model = causal_part(target.model)
        self._model_name = type(causal_model or target.model).__name__
        self._is_causal = causal_model is not None or not pretrained_parts(target.model)
        # A subclass or a wrapper of the user's may compute any loss from the labels.
        has_stock_wrapper = type(target.model).__module__.startswith(("transformers.", "peft."))
        self._has_stock_loss = has_stock_wrapper and type(causal_model).__module__.startswith("transformers.")

        self._modules = list(target.model.modules())
        self._longest_unscaled_inputs = list(filter(None, map(longest_unscaled_input, self._modules)))
        self._obstacles = Obstacles(target, self._model_name, self.decoder, self.parity_check)
        self._packed_batches = PackedBatches(self._model_name, self.parity_check)
        self._mixers: Mixers | None = None
        self._padding_reads = PaddingReads()
        self._packing_limits: Packed | None = None  # All packed batches so far were within these.
        self._assumed: list[Packed | None] = []  # a stack of the values given to `assuming`

    @contextmanager
    def running(self, inputs: Any, target: Any, placed: Any, loss_fn: Any, has_data: bool) -> Iterator[None]:
        """Surrounds the passes of one micro-batch, and sets `batch` for them.

        Args:
            inputs: The model's inputs as the user gave them, which is usually on the host.
            target: The loss's target, likewise.
            placed: `inputs` on the device.
            loss_fn: The run's loss, or None if the model computes its own.
            has_data: False for a dummy micro-batch, which only keeps the ranks in step.
        """
        outer_batch = self.batch
        self.batch = self._read_batch(inputs, target, placed, loss_fn, has_data) or outer_batch
        try:
            yield
        finally:
            self.batch = outer_batch

    def expect_own_loss(self) -> None:
        """Says that the run's `loss_fn`, or the model's, and not the user's loop will score this micro-batch."""
        if self.batch is not None:
            self.batch.is_scored_by_run = True

    def packing_of(self, inputs: Any) -> Packed | None:
        """Returns the limits with which a packed batch gets varlen attention, or None if this batch gets none.

        Raises:
            RecipeError: If the batch is packed, and the model cannot keep its records apart.
        """
        if self._assumed:
            return self._assumed[-1]
        named = decoder_inputs(inputs)
        has_packed_rows = self._packed_batches.check(named)
        if not self.is_on or "position_ids" not in named:
            return None
        if "attention_mask" in named and not has_packed_rows:
            return None

        tokens = named["input_ids"]
        positions = named["position_ids"]
        if not positions.is_cpu:
            self.ran_padded = _BATCH_IS_ON_GPU
            return None
        if positions.shape != tokens.shape:
            return None
        # After one packed batch, one that happens to have a single record in each row takes the same path and graph.
        lengths = record_lengths(np.from_dlpack(positions))
        if len(lengths) <= len(tokens) and self._packing_limits is None:
            return None

        exact = Packed(records=len(lengths), longest=int(lengths.max()))
        limits = _grown_limits(self._packing_limits, exact)
        self._packing_limits = limits
        if not self._allows_varlen("packed", exact.longest):
            return None

        recipe = self.target.recipe
        if recipe.cuda_graphs.is_on or recipe.compile_mode.makes_graphs:
            return limits
        if recipe.compile_mode.is_on:  # The number of records is a static shape, and the longest is a dynamic one.
            return Packed(limits.records, exact.longest)
        return exact

    @contextmanager
    def assuming(self, packed: Packed | None) -> Iterator[None]:
        """Makes `packing_of` return `packed` without reading the batch.

        A CUDA graph of the step needs this, since its batch is on the device before it is split into micro-batches.
        """
        self._assumed.append(packed)
        try:
            yield
        finally:
            self._assumed.pop()

    def most_labels(self, rows: int) -> int | None:
        """Returns an upper bound on the labels among `rows` rows of the micro-batch's logits, if the host knows one.

        With it, the vocabulary loss can skip the unlabelled rows without counting them on the GPU.
        """
        batch = self.batch
        if batch is None or rows > batch.shape.numel():
            return None
        if batch.labelled is not None and batch.reads_only_labelled:
            return max(1, int(batch.labelled.sum()))
        if batch.computed_tokens is not None:
            return max(1, batch.computed_tokens)
        return None

    def call_model(self, model: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Returns `model(**arguments)`, for the model around the decoder. Its masks for the decoder are deferred."""
        batch = self.batch
        if batch is None or self.decoder is None or not batch.is_given(arguments):
            return model(**arguments)
        mask = arguments.get("attention_mask")
        batch.deferral = MaskDeferral(self.decoder.module.config, batch.shape, mask, batch.has_packed_rows)
        try:
            with making_masks(batch.deferral):
                return model(**arguments)
        finally:
            batch.deferral = None

    def decode(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Returns `decoder(**arguments)`, computed with varlen attention if that is safe. No argument may be None."""
        batch = self.batch
        if batch is None:
            return decoder(**arguments)
        with nullcontext() if batch.deferral is None else batch.deferral.paused():
            return self._decode_batch(batch, decoder, arguments)

    def _decode_batch(self, batch: HostBatch, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        # transformers keeps packed records apart only if it gets no cache and no mask.
        assert self.decoder is not None
        if batch.has_packed_rows and not has_cache(arguments):
            arguments = arguments | self.decoder.without_cache
        if batch.has_packed_rows and batch.deferral is not None:  # A model that needs no positions may drop them.
            arguments = {"position_ids": batch.inputs["position_ids"].tensor} | arguments
        rows = self._varlen_rows(batch, arguments)
        is_shared = batch.shared_lengths is not None and self._can_share(rows, arguments)
        if rows is None:
            return self._decode_as_given(batch, decoder, arguments)

        if isinstance(rows, Padded) and not batch.reads_only_labelled:
            loss_reads_padding = self._padding_reads.loss_reads(rows.form)
            if loss_reads_padding is None:
                output = self._decode_as_given(batch, decoder, arguments)
                return self._watch_gradients(rows, output) if batch.has_data else output
            if loss_reads_padding:
                self.ran_padded = "the loss reads the outputs at the padding"
                return self._decode_as_given(batch, decoder, arguments)

        self.target.note_fusion("unpad")
        batch.computed_tokens = int(rows.computed.sum()) if isinstance(rows, Padded) else None
        if isinstance(rows, Padded) and self._obstacles.to_varlen(rows.form, rows.longest):
            return self._decode_apart(Apart.of_padded(rows), decoder, arguments)
        batch.is_in_one_row = isinstance(rows, Padded)
        if is_shared and isinstance(rows, Padded) and batch.shared_lengths is not None:
            self.target.note_fusion("shared_prefixes")
            return self._decode_rows(SharedPrefixes(rows, batch.shared_lengths), decoder, arguments)
        return self._decode_rows(rows, decoder, arguments)

    def _can_share(self, rows: Padded | Packed | None, arguments: dict[str, Any]) -> bool:
        """Returns whether the batch's shared prefixes can be computed once, and notes the reason if they cannot."""
        assert self.parity_check is not None
        if not isinstance(rows, Padded) or rows.form != "right" or _has_image_spans(arguments):
            reason: object = self.ran_padded or "the batch is not unpadded"
        elif any(limit < rows.longest for limit in self._longest_unscaled_inputs):
            reason = "its rotary scaling depends on the length of each row"
        else:
            reason = self._obstacles.to_varlen("right", rows.longest)
            reason = reason or self.parity_check.mismatch_with_shared_prefixes()
        if reason:
            self.target.note_not_fused("shared_prefixes", f"a prompt is computed for each answer, since {reason}")
        return not reason

    def _decode_rows(self, rows: Rows | SharedPrefixes, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        assert self.decoder is not None and self.parity_check is not None
        if self._mixers is None and self.parity_check.mixers:
            self._mixers = Mixers(self.decoder.module, self.target.patches)
            self._mixers.keep_apart(self.parity_check.mixers)
        callee = Callee(decoder, self.parity_check.needs_positions, self._mixers, self.decoder.is_from_transformers)
        return rows.call(callee, arguments | self.decoder.without_cache)

    def _decode_apart(self, rows: Apart, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        assert self.batch is not None
        self.batch.is_in_one_row = True
        if self.is_on:
            reason = self._obstacles.to_varlen(
                "right" if self.batch and not self.batch.has_packed_rows else "packed", 0
            )
            self.target.note_not_fused("varlen_attention", f"{reason}, so records of like lengths run together")
            self.target.note_fusion("unpad")
        return self._decode_rows(rows, decoder, arguments)

    def _decode_as_given(self, batch: HostBatch, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Runs the batch in its own shape. If its rows are full, it still gets no dense mask."""
        if self._takes_full_rows(batch, arguments):
            self.target.note_fusion("varlen_attention")
            return self._decode_rows(Full(batch.shape[1]), decoder, arguments)

        if batch.has_packed_rows:
            assert self.parity_check is not None
            mixes_records = self.parity_check.mismatch_when_packed() is not None
            lengths = batch.packed_lengths
            if mixes_records and (lengths is None or not self._can_run_apart(batch, arguments, "packed")):
                raise self._packed_batches.refusal(self.ran_padded or "fusion.unpad is off")
            if mixes_records or not deferred_masks_in(arguments.get("attention_mask")):
                arguments = {name: value for name, value in arguments.items() if name != "attention_mask"}
            if mixes_records and lengths is not None:
                self.ran_padded = None
                return self._decode_apart(Apart.of_packed(lengths), decoder, arguments)
        return Callee(decoder, mixers=self._mixers).run_plainly(with_masks_made(arguments))

    def _can_run_apart(self, batch: HostBatch, arguments: dict[str, Any], form: Form) -> bool:
        has_lists = any(tensors_in(value) for value in arguments.values() if isinstance(value, list | tuple))
        if has_lists or _has_image_spans(arguments) or not batch.describes(arguments):
            return False
        if form != "packed" and deferred_masks_in(arguments.get("attention_mask")):
            return False
        return self._obstacles.allow_records_apart(form)

    def _takes_full_rows(self, batch: HostBatch, arguments: dict[str, Any]) -> bool:
        assert self.decoder is not None
        length = batch.shape[1]
        has_image_spans = _has_image_spans(arguments)
        if not batch.is_full or not (has_image_spans or self.decoder.makes_dense_mask(length)):
            return False
        if not batch.describes(arguments) or self._returns_attention_weights(arguments):
            return False
        if self.decoder.attention == "eager" and users_hook(self._modules):  # It may read the attention weights.
            return False
        return self._obstacles.to_varlen("full", length, has_image_spans) is None

    def _returns_attention_weights(self, arguments: dict[str, Any]) -> bool:
        config = getattr(self.decoder and self.decoder.module, "config", None)
        return bool(arguments.get("output_attentions", getattr(config, "output_attentions", False)))

    def _read_batch(self, inputs: Any, target: Any, placed: Any, loss_fn: Any, has_data: bool) -> HostBatch | None:
        """Returns None for a batch that has no token ids, or that has no version counters."""
        named = decoder_inputs(inputs)
        if not named:
            return None
        on_device = decoder_inputs(placed)
        if any(tensor.is_inference() for tensor in on_device.values()):
            return None

        given = {name: DeviceInput(tensor, private.version(tensor)) for name, tensor in on_device.items()}
        if tracing_alone.get():  # An estimate chooses the length of its rows so that they can all be full.
            return HostBatch(given, None, None, False, has_data, is_full=True, has_packed_rows=False, packed=None)

        shape = named["input_ids"].shape
        mask = named.get("attention_mask")
        if self.is_on and mask is not None and not mask.is_cpu and not self._assumed:
            self.ran_padded = _BATCH_IS_ON_GPU
        host_mask = read_on_host(mask, shape)
        real = None if host_mask is None else host_mask != 0

        labelled, has_known_loss = self._read_labels(inputs, target, loss_fn, shape)
        has_only_tokens = mask is None and "position_ids" not in named
        if has_only_tokens and labelled is not None and has_known_loss and loss_fn is not None:
            # Attention is causal, so whatever follows a row's last label cannot change the loss. It counts as padding.
            real = np.maximum.accumulate(labelled[:, ::-1], 1)[:, ::-1]

        # Other inputs, such as images, may differ between rows whose tokens are the same.
        has_only_text = not isinstance(inputs, Mapping) or set(inputs) <= {"input_ids", "attention_mask"}
        shared = None
        if self.is_on and getattr(loss_fn, "shares_prefixes", False) and has_only_text and real is not None:
            input_ids = read_on_host(named["input_ids"], shape)
            shared = None if input_ids is None else shared_lengths(input_ids, real)

        packed = self.packing_of(inputs)
        if self.is_on and self.decoder is None and host_mask is not None and not host_mask.all():
            self.ran_padded = self._obstacles.to_varlen("right", 0)  # `decode`, which would say it, is never called.
        return HostBatch(
            inputs=given,
            real=real,
            labelled=labelled,
            has_known_loss=has_known_loss,
            has_data=has_data,
            is_full=_is_full(named, shape),
            has_packed_rows="position_ids" in named and self._packed_batches.was_packed,
            packed=packed,
            packed_lengths=None if self._assumed else _packed_lengths(named, shape),
            shared_lengths=shared,
        )

    def _read_labels(self, inputs: Any, target: Any, loss_fn: Any, shape: torch.Size) -> _Labels:
        """Finds the labels in the target of one of optforge's losses, or else in a transformers model's `labels`."""
        if getattr(loss_fn, "reads_labelled_only", False):
            labels = read_on_host(target, shape)
            if labels is not None:
                return _Labels(labels != IGNORE, has_known_loss=True)

        if (
            self.decoder is not None
            and self._is_causal
            and isinstance(inputs, Mapping)
            and "shift_labels" not in inputs
        ):
            labels = read_on_host(inputs.get("labels"), shape)
            if labels is not None:
                # transformers shifts the labels: the output at a position is scored against the next one's label.
                labelled = np.pad(labels[:, 1:] != IGNORE, ((0, 0), (0, 1)))
                return _Labels(labelled, has_known_loss=loss_fn is None and self._has_stock_loss)
        return _Labels(None, has_known_loss=False)

    def _varlen_rows(self, batch: HostBatch, arguments: dict[str, Any]) -> Padded | Packed | None:
        """Returns how this call of the decoder can use varlen attention, or None if it cannot or need not."""
        if batch.packed is None and not batch.has_padding and batch.shared_lengths is None:
            return None
        if not batch.describes(arguments):
            self.ran_padded = "the model's decoder gets a cache, or other inputs than the batch's"
            return None
        if self._returns_attention_weights(arguments):
            self.ran_padded = "output_attentions asks for the attention weights, which varlen attention never holds"
            return None
        has_image_spans = _has_image_spans(arguments)
        if batch.packed is not None:
            if has_image_spans and not self._allows_varlen("packed", batch.packed.longest, has_image_spans):
                return None
            return replace(batch.packed, lengths=batch.packed_lengths)
        if batch.has_packed_rows or batch.real is None or not self.is_on:
            return None

        hook = users_hook(self._modules)
        if hook:
            self.ran_padded = f"the hook {hook} has to see the batch in its own shape"
            return None
        # Without a mask, the padding was inferred from the labels. The user's own loop may read any output, though,
        # and the last label's token may see later ones that are in its image span.
        if "attention_mask" not in batch.inputs and (not batch.is_scored_by_run or has_image_spans):
            return None

        rows = Padded(batch.real)
        if rows.has_holes:
            self.ran_padded = "an attention mask has padding between its tokens"
            return None
        if rows.form == "left" and self._obstacles.to_varlen("left", rows.longest):
            rows = Padded(batch.real, runs_leading_pads=False)
        reason = self._obstacles.to_varlen(rows.form, rows.longest, has_image_spans)
        if reason is not None:
            assert self.parity_check is not None
            is_up_to_model = not self.target.recipe.fusion.against_unpadding(self.target.recipe, shapes_vary=True)
            is_up_to_model = is_up_to_model and self.parity_check.mismatch_with_varlen(rows.form) is not None
            if not is_up_to_model or not self._can_run_apart(batch, arguments, rows.form):
                self.ran_padded = reason
                return None
        if batch.labelled is not None and (batch.labelled & ~rows.computed).any():
            self.ran_padded = f"padding has labels; set them to {IGNORE}"
            if not (batch.labelled & ~rows.real & ~rows.leading_pads).any():
                self.ran_padded = "a record's first token is predicted from the padding on its left; pad on the right"
            return None
        return rows

    def _allows_varlen(self, form: Form, longest: int, has_image_spans: bool = False) -> bool:
        reason = self._obstacles.to_varlen(form, longest, has_image_spans)
        if reason is not None:
            self.ran_padded = reason
        return reason is None

    def _watch_gradients(self, rows: Padded, output: Any) -> Any:
        output = gathered(output)  # No gradient comes through a stand-in, so a hook on one would never run.
        has_gradients = self._padding_reads.watch(rows, output)
        if not has_gradients and torch.is_grad_enabled():
            self.ran_padded = "no gradient reaches the decoder, so nothing shows whether the loss reads the padding"
        return output


def _is_full(inputs: dict[str, torch.Tensor], shape: torch.Size) -> bool:
    if "attention_mask" in inputs:
        mask = read_on_host(inputs["attention_mask"], shape)
        if mask is None or not mask.all():
            return False
    if "position_ids" not in inputs:
        return True
    positions = read_on_host(inputs["position_ids"], shape)
    return positions is not None and bool((np.diff(positions) == 1).all())


def _packed_lengths(inputs: dict[str, torch.Tensor], shape: torch.Size) -> tuple[int, ...] | None:
    positions = read_on_host(inputs.get("position_ids"), shape)
    return None if positions is None else tuple(record_lengths(positions).tolist())


def _has_image_spans(arguments: dict[str, Any]) -> bool:
    masks = deferred_masks_in(arguments.get("attention_mask"))
    return any(mask.pattern is not None and mask.pattern.groups is not None for mask in masks)


def _grown_limits(limits: Packed | None, batch: Packed) -> Packed:
    """Returns limits that `batch` is within too. They are powers of two and never shrink, so few graphs are made."""
    records = 1 << batch.records.bit_length()
    longest = 1 << (batch.longest - 1).bit_length()
    if limits is None:
        return Packed(records, longest)
    return Packed(max(records, limits.records), max(longest, limits.longest))


def _apply(target: Transformed) -> None:
    """Wraps the model's decoder, if it has a known one, so that its calls go through `Unpadding.decode`."""
    if not target.optimizer:
        return
    # Under tensor or context parallelism it exists already, since it has to be made before those change the model.
    unpadding = target.unpadding if isinstance(target.unpadding, Unpadding) else Unpadding(target)
    target.unpadding = unpadding
    decoder = unpadding.decoder
    if decoder is None:
        return
    if unpadding.is_on:
        target.patches.scopes.append(decoder.taking_cu_seqlens)

    _route_calls(decoder.module, decoder.method, unpadding.decode, target.patches)
    parts = pretrained_parts(target.model)
    if parts and type(parts[0]).__module__.startswith("transformers."):  # A user's subclass may move the tokens.
        _route_calls(parts[0], "forward", unpadding.call_model, target.patches)


def _route_calls(
    routed: nn.Module, method: str, through: Callable[[Callable[..., Any], dict[str, Any]], Any], patches: Patches
) -> None:
    """Makes a module's method return `through(plain_method, arguments)`. The arguments all have names and values."""
    plain_forward = forward_of(routed, method)
    parameter_names = list(inspect.signature(getattr(routed, method)).parameters)

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_a_copy = module is not routed
        # The last parameter may be **kwargs, whose name must not be given to a positional argument.
        can_name_arguments = len(args) < max(2, len(parameter_names))
        if torch.compiler.is_compiling() or is_a_copy or not can_name_arguments:
            return plain_forward(module, *args, **kwargs)
        named = dict(zip(parameter_names, args, strict=False)) | kwargs
        arguments = {name: value for name, value in named.items() if value is not None}
        return through(functools.partial(plain_forward, module), arguments)

    patches.set_forward(routed, forward, method)


UNPAD = Technique("fusion", _apply)
