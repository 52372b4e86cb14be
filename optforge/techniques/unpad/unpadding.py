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
`Unpadding.decode`, which wraps the decoder, sees the arguments that really arrive, and chooses.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from optforge.interface import IGNORE
from optforge.runtime import private
from optforge.runtime.scattered import gathered
from optforge.runtime.world import tracing_alone
from optforge.techniques.hooks import users_hook
from optforge.techniques.huggingface import causal_part
from optforge.techniques.patches import forward_of
from optforge.techniques.technique import Technique, Transformed
from optforge.techniques.unpad.decoder import decoder_of
from optforge.techniques.unpad.host_batch import DeviceInput, HostBatch, decoder_inputs, read_on_host
from optforge.techniques.unpad.kernel_checks import dropout_mismatch, kernel_mismatch
from optforge.techniques.unpad.packed_batches import PackedBatches
from optforge.techniques.unpad.padding_reads import PaddingReads
from optforge.techniques.unpad.parity import UnpadParityCheck
from optforge.techniques.unpad.rows import Form, Packed, Padded, record_lengths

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
        self.decoder = decoder_of(target.model)
        self.parity_check = None if self.decoder is None else UnpadParityCheck(self.decoder)
        self.batch: HostBatch | None = None
        self.ran_padded: str | None = None

        language_model = causal_part(target.model)
        self._model_name = type(language_model or target.model).__name__
        # A subclass or a wrapper of the user's may compute any loss from the labels.
        has_stock_wrapper = type(target.model).__module__.startswith(("transformers.", "peft."))
        self._has_stock_loss = has_stock_wrapper and type(language_model).__module__.startswith("transformers.")

        self._modules = list(target.model.modules())
        self._packed_batches = PackedBatches(self._model_name, self.parity_check)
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

    def decode(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Returns `decoder(**arguments)`, computed with varlen attention if that is safe. No argument may be None."""
        batch = self.batch
        if batch is None:
            return decoder(**arguments)

        # transformers keeps packed records apart only if it gets no cache and no mask.
        without_cache = {} if self.decoder is None else self.decoder.without_cache
        if batch.has_packed_rows and "past_key_values" not in arguments:
            arguments = arguments | without_cache
        rows = self._varlen_rows(batch, arguments)
        if rows is None:
            if batch.has_packed_rows:
                arguments = {name: value for name, value in arguments.items() if name != "attention_mask"}
            return decoder(**arguments)

        if isinstance(rows, Padded) and not batch.reads_only_labelled:
            loss_reads_padding = self._padding_reads.loss_reads(rows.form)
            if loss_reads_padding is None:
                output = decoder(**arguments)
                return self._watch_gradients(rows, output) if batch.has_data else output
            if loss_reads_padding:
                self.ran_padded = "the loss reads the outputs at the padding"
                return decoder(**arguments)

        self.target.note_fusion("unpad")
        batch.is_in_one_row = isinstance(rows, Padded)
        batch.computed_tokens = int(rows.computed.sum()) if isinstance(rows, Padded) else None
        return rows.call(decoder, arguments | without_cache)

    def _read_batch(self, inputs: Any, target: Any, placed: Any, loss_fn: Any, has_data: bool) -> HostBatch | None:
        """Returns None for a batch that has no token ids, that is being traced, or that has no version counters."""
        named = decoder_inputs(inputs)
        if not named or tracing_alone.get():
            return None
        on_device = decoder_inputs(placed)
        if any(tensor.is_inference() for tensor in on_device.values()):
            return None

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

        packed = self.packing_of(inputs)
        if self.is_on and self.decoder is None and host_mask is not None and not host_mask.all():
            self.ran_padded = self._why_no_varlen("right", 0)  # `decode`, which would say it, is never called.
        return HostBatch(
            inputs={name: DeviceInput(tensor, private.version(tensor)) for name, tensor in on_device.items()},
            real=real,
            labelled=labelled,
            has_known_loss=has_known_loss,
            has_data=has_data,
            has_packed_rows="position_ids" in named and self._packed_batches.was_packed,
            packed=packed,
        )

    def _read_labels(self, inputs: Any, target: Any, loss_fn: Any, shape: torch.Size) -> _Labels:
        """Finds the labels in the target of one of optforge's losses, or else in a transformers model's `labels`."""
        if getattr(loss_fn, "reads_labelled_only", False):
            labels = read_on_host(target, shape)
            if labels is not None:
                return _Labels(labels != IGNORE, has_known_loss=True)

        if self.decoder is not None and isinstance(inputs, Mapping) and "shift_labels" not in inputs:
            labels = read_on_host(inputs.get("labels"), shape)
            if labels is not None:
                # transformers shifts the labels: the output at a position is scored against the next one's label.
                labelled = np.pad(labels[:, 1:] != IGNORE, ((0, 0), (0, 1)))
                return _Labels(labelled, has_known_loss=loss_fn is None and self._has_stock_loss)
        return _Labels(None, has_known_loss=False)

    def _varlen_rows(self, batch: HostBatch, arguments: dict[str, Any]) -> Padded | Packed | None:
        """Returns how this call of the decoder can use varlen attention, or None if it cannot or need not."""
        if batch.packed is None and not batch.has_padding:
            return None
        if not batch.describes(arguments):
            self.ran_padded = "the model's decoder gets a cache, or other inputs than the batch's"
            return None
        if batch.packed is not None:
            return batch.packed
        if batch.has_packed_rows or batch.real is None or not self.is_on:
            return None

        hook = users_hook(self._modules)
        if hook:
            self.ran_padded = f"the hook {hook} has to see the batch in its own shape"
            return None
        if "attention_mask" not in arguments and not batch.is_scored_by_run:
            return None  # The padding was inferred from the labels, and the user's own loop may read any output.

        rows = Padded(batch.real)
        if rows.has_holes:
            self.ran_padded = "an attention mask has padding between its tokens"
            return None
        if batch.labelled is not None and (batch.labelled & ~rows.computed).any():
            self.ran_padded = f"padding has labels; set them to {IGNORE}"
            return None
        return rows if self._allows_varlen(rows.form, rows.longest) else None

    def _allows_varlen(self, form: Form, longest: int) -> bool:
        reason = self._why_no_varlen(form, longest)
        if reason is not None:
            self.ran_padded = reason
        return reason is None

    def _why_no_varlen(self, form: Form, longest: int) -> str | None:
        """Returns what the recipe, the model or the GPU has against a batch with records of up to `longest` tokens."""
        target = self.target
        name = self._model_name
        if self.decoder is None or self.parity_check is None:
            return f"{name} is neither a causal transformers model nor optforge's GPT"
        if conflict := target.recipe.fusion.against_unpadding(target.recipe, shapes_vary=form != "packed"):
            return conflict

        config = getattr(self.decoder.module, "config", None)
        attention = getattr(config, "_attn_implementation", "sdpa")
        if attention != "sdpa":
            return f"{name} runs {attention} attention, and not sdpa"
        if longest > self.decoder.window:
            return f"a record is longer than the attention window of {self.decoder.window} tokens"
        if mismatch := self.parity_check.mismatch_with_varlen(form):
            return f"{name} was tried, and {mismatch}"

        if target.device.type != "cuda":
            return None
        if mismatch := kernel_mismatch(target.device, target.dtypes.compute):
            return mismatch.reason
        if self.decoder.module.training:
            for head_sizes in self.parity_check.heads_with_dropout:
                if mismatch := dropout_mismatch(target.device, target.dtypes.compute, head_sizes):
                    return mismatch.reason
        return None

    def _watch_gradients(self, rows: Padded, output: Any) -> Any:
        output = gathered(output)  # No gradient comes through a stand-in, so a hook on one would never run.
        has_gradients = self._padding_reads.watch(rows, output)
        if not has_gradients and torch.is_grad_enabled():
            self.ran_padded = "no gradient reaches the decoder, so nothing shows whether the loss reads the padding"
        return output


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

    plain_forward = forward_of(decoder.module, decoder.method)
    parameter_names = list(inspect.signature(getattr(decoder.module, decoder.method)).parameters)

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_a_copy = module is not decoder.module
        # The last parameter may be **kwargs, whose name must not be given to a positional argument.
        can_name_arguments = len(args) < max(2, len(parameter_names))
        if torch.compiler.is_compiling() or is_a_copy or not can_name_arguments:
            return plain_forward(module, *args, **kwargs)
        named = dict(zip(parameter_names, args, strict=False)) | kwargs
        arguments = {name: value for name, value in named.items() if value is not None}
        return unpadding.decode(functools.partial(plain_forward, module), arguments)

    target.patches.set_forward(decoder.module, forward, decoder.method)


UNPAD = Technique("fusion", _apply)
