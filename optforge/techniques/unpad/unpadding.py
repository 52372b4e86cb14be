"""Decides for each micro-batch whether it runs record by record, from what the host knows of it.

That takes a model whose records stay apart, and a loss that reads no padding. The first is tried on a copy. The second
follows from the labels where the loss is known. Any other loss gets one padded micro-batch, and its gradient is
watched.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optforge.interface import IGNORE
from optforge.runtime import private
from optforge.runtime.scattered import gathered
from optforge.runtime.trees import tensors_in
from optforge.runtime.world import tracing_alone
from optforge.techniques.hooks import users_hook
from optforge.techniques.huggingface import causal_part
from optforge.techniques.patches import forward_of
from optforge.techniques.technique import Technique, Transformed
from optforge.techniques.unpad.packed_batches import PackedBatches
from optforge.techniques.unpad.parity import UnpadParityCheck, against_dropout, against_kernel, decoder_of
from optforge.techniques.unpad.rows import Form, Packed, Padded, record_lengths

_INPUTS = ("input_ids", "attention_mask", "position_ids")
_ON_GPU = "the batch is on the GPU, where reading it would wait; pass it on the host"


@dataclass
class _Batch:
    """The micro-batch that is running."""

    given: dict[str, tuple[Tensor, int]]  # what the decoder should get, with the versions
    packed: Packed | None
    real: np.ndarray | None  # by the attention mask
    labelled: np.ndarray | None  # the positions whose outputs have a label
    has_known_loss: bool  # which reads those alone, if it is the run's own
    counts: bool  # false for one that only keeps the ranks in step
    has_packed_rows: bool
    is_scored: bool = False
    is_in_one_row: bool = False  # while the decoder runs without the padding
    computed: int | None = None  # positions, once it has run unpadded


class Unpadding:
    """Owns the evidence, and the running micro-batch. It also tells the vocabulary loss how many labels that has."""

    def __init__(self, target: Transformed) -> None:
        self.target, self.is_on = target, bool(target.recipe.fusion.unpad)
        self.decoder = decoder_of(target.model)
        self.parity_check = UnpadParityCheck(self.decoder) if self.decoder else None
        self.ran_padded: str | None = None  # why, the last time
        part = causal_part(target.model)
        self._model_name = type(part or target.model).__name__
        is_stock = type(target.model).__module__.startswith(("transformers.", "peft."))
        self._has_stock_loss = is_stock and type(part).__module__.startswith("transformers.")
        self._packed_batches = PackedBatches(self._model_name, self.parity_check)
        self._modules = list(target.model.modules())
        self._reads_padding: dict[Form, bool] = {}
        self._packing_limits: Packed | None = None  # that all packed batches so far were within
        self._assumed: list[Packed | None] = []
        self._batch: _Batch | None = None

    def packing_of(self, inputs: Any) -> Packed | None:
        if self._assumed:
            return self._assumed[-1]
        named = _named(inputs)
        positions, tokens = named.get("position_ids"), named.get("input_ids")
        has_packed_rows = self._packed_batches.check(named)
        if not self.is_on or tokens is None or positions is None:
            return None
        if "attention_mask" in named and not has_packed_rows:
            return None
        if not positions.is_cpu:
            return self._refuse(_ON_GPU)
        lengths = record_lengths(np.from_dlpack(positions))
        if positions.shape != tokens.shape or not (self._packing_limits or len(lengths) > len(tokens)):
            return None
        exact = Packed(len(lengths), int(lengths.max()))
        limits = self._packing_limits = _grown(self._packing_limits, exact)
        if not self._allows("packed", exact.longest):
            return None
        recipe = self.target.recipe
        if recipe.cuda_graphs.is_on or recipe.compile_mode.makes_graphs:
            return limits
        if recipe.compile_mode.is_on:  # the number of records is a static shape, and the longest is a dynamic one
            return Packed(limits.records, exact.longest)
        return exact

    @contextmanager
    def assuming(self, packed: Packed | None) -> Iterator[None]:
        """For a batch that is moved to the device whole, before it is cut into micro-batches."""
        self._assumed.append(packed)
        try:
            yield
        finally:
            self._assumed.pop()

    @contextmanager
    def running(self, inputs: Any, target: Any, placed: Any, loss_fn: Any, counts: bool) -> Iterator[None]:
        """`placed` is `inputs` on the device."""
        named, before = _named(inputs), self._batch
        if (
            "input_ids" in named
            and not tracing_alone.get()
            and not any(tensor.is_inference() for tensor in _named(placed).values())
        ):
            shape, mask = named["input_ids"].shape, named.get("attention_mask")
            if self.is_on and mask is not None and not mask.is_cpu and not self._assumed:
                self._refuse(_ON_GPU)
            real = _on_host(mask, shape)
            labelled, is_known = self._labelled(inputs, target, loss_fn, shape)
            given = {name: (tensor, private.version(tensor)) for name, tensor in _named(placed).items()}
            real = None if real is None else real != 0
            if mask is None and "position_ids" not in named and is_known and loss_fn is not None:
                real = np.maximum.accumulate(labelled[:, ::-1], 1)[:, ::-1]  # type: ignore[index]  # up to the last label
            packed = self.packing_of(inputs)
            has_packed_rows = "position_ids" in named and self._packed_batches.was_packed
            self._batch = _Batch(given, packed, real, labelled, is_known, counts, has_packed_rows)
            if self.is_on and self.decoder is None and mask is not None and real is not None and not real.all():
                self._allows("right", 0)  # to say why not
        try:
            yield
        finally:
            self._batch = before

    def expect_own_loss(self) -> None:
        """The run's `loss_fn`, or the model's, will score the running micro-batch, and not a loop of the user's."""
        if self._batch:
            self._batch.is_scored = True

    def most_labels(self, rows: int) -> int | None:
        """Among `rows` logits of the running micro-batch, if the host knows."""
        batch = self._batch
        if batch is None or rows > batch.given["input_ids"][0].numel():
            return None
        is_known = batch.labelled is not None and batch.has_known_loss and batch.is_scored
        count = int(batch.labelled.sum()) if is_known else batch.computed  # type: ignore[union-attr]
        return None if count is None else max(1, count)

    def decode(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """`arguments` are those that are not None."""
        batch = self._batch
        if batch is None:
            return decoder(**arguments)
        without_cache = self.decoder.without_cache if self.decoder else {}
        if batch.has_packed_rows and "past_key_values" not in arguments:
            # transformers keeps packed records apart only with no cache and no mask. Their positions say it all.
            arguments = arguments | without_cache
        rows = self._rows(batch, arguments)
        if rows is None and batch.has_packed_rows:
            return decoder(**{name: value for name, value in arguments.items() if name != "attention_mask"})
        if rows is None:
            return decoder(**arguments)
        if isinstance(rows, Padded) and not (batch.has_known_loss and batch.is_scored):
            if rows.form not in self._reads_padding:
                return self._watched(rows, decoder(**arguments)) if batch.counts else decoder(**arguments)
            if self._reads_padding[rows.form]:
                self._refuse("the loss reads the outputs at the padding")
                return decoder(**arguments)
        self.target.note_fusion("unpad")
        batch.computed = int(rows.computed.sum()) if isinstance(rows, Padded) else None
        batch.is_in_one_row = isinstance(rows, Padded)
        return rows.call(decoder, arguments | without_cache)

    def is_within(self, length: int) -> bool:
        """Whether the running micro-batch's shape alone shows that none of its positions reaches `length`."""
        batch = self._batch
        if batch is None or "position_ids" in batch.given:
            return False
        return batch.given["input_ids"][0].shape[-1] <= length

    def layout_of_records(self, positions: Tensor) -> tuple[np.ndarray | None, bool] | None:
        """Where the decoder's real tokens are, and whether the batch gave their `positions`. None outside a batch."""
        batch = self._batch
        if batch is None or positions.ndim != 2:
            return None
        are_given = "position_ids" in batch.given
        if batch.is_in_one_row:
            return None, are_given
        if positions.shape[1] != batch.given["input_ids"][0].shape[1]:
            return None
        if batch.real is None and "attention_mask" in batch.given:
            return batch.given["attention_mask"][0].cpu().numpy() != 0, are_given
        return batch.real, are_given

    def _labelled(self, inputs: Any, target: Any, loss_fn: Any, shape: torch.Size) -> tuple[np.ndarray | None, bool]:
        if getattr(loss_fn, "reads_labelled_only", False) and (labels := _on_host(target, shape)) is not None:
            return labels != IGNORE, True
        if self.decoder is None or not isinstance(inputs, Mapping) or "shift_labels" in inputs:
            return None, False
        if (labels := _on_host(inputs.get("labels"), shape)) is None:
            return None, False
        return np.pad(labels[:, 1:] != IGNORE, ((0, 0), (0, 1))), loss_fn is None and self._has_stock_loss

    def _rows(self, batch: _Batch, arguments: dict[str, Any]) -> Padded | Packed | None:
        if not batch.packed and (batch.real is None or batch.real.all() or not batch.real.any()):
            return None
        if not _gets_the_batch(batch, arguments):
            return self._refuse("the model's decoder gets a cache, or other inputs than the batch's")
        if batch.packed or batch.has_packed_rows or batch.real is None:
            return batch.packed
        if not self.is_on:
            return None
        if hook := users_hook(self._modules):
            return self._refuse(f"the hook {hook} has to see the batch in its own shape")
        if "attention_mask" not in arguments and not batch.is_scored:
            return None
        rows = Padded(batch.real)
        if rows.has_holes:
            return self._refuse("an attention mask has padding between its tokens")
        if batch.labelled is not None and (batch.labelled & ~rows.computed).any():
            return self._refuse(f"padding has labels; set them to {IGNORE}")
        return rows if self._allows(rows.form, rows.longest) else None

    def _allows(self, form: Form, longest: int) -> bool:
        mismatch = self._objection(form, longest)
        self._refuse(mismatch)
        return mismatch is None

    def _objection(self, form: Form, longest: int) -> str | None:
        target, name = self.target, self._model_name
        if self.decoder is None or self.parity_check is None:
            return f"{name} is neither a causal transformers model nor optforge's GPT"
        if mismatch := target.recipe.fusion.against_unpadding(target.recipe, shapes_vary=form != "packed"):
            return mismatch
        attention = getattr(getattr(self.decoder.module, "config", None), "_attn_implementation", "sdpa")
        if attention != "sdpa":
            return f"{name} runs {attention} attention, and not sdpa"
        if longest > self.decoder.window:
            return f"a record is longer than the attention window of {self.decoder.window} tokens"
        if mismatch := self.parity_check.against(form):
            return f"{name} was tried, and {mismatch}"
        if target.device.type != "cuda":
            return None
        if mismatch := against_kernel(target.device, target.dtypes.compute):
            return mismatch
        if self.decoder.module.training:
            for head_sizes in self.parity_check.heads_with_dropout:
                if mismatch := against_dropout(target.device, target.dtypes.compute, *head_sizes):
                    return mismatch
        return None

    def _refuse(self, why: str | None) -> Any:
        self.ran_padded = why or self.ran_padded

    def _watched(self, rows: Padded, output: Any) -> Any:
        def watch(gradient: Tensor | None) -> None:
            if gradient is not None and gradient.isfinite().all() and gradient.any():
                reached = gradient.reshape(*rows.real.shape, -1).ne(0).any(-1).cpu().numpy()
                reads = bool((reached & ~rows.computed).any())
                self._reads_padding[rows.form] = self._reads_padding.get(rows.form, False) or reads

        output = gathered(output)
        watched = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        for tensor in watched if not rows.computed.all() else ():
            if tensor.shape[:2] == rows.real.shape or tensor.shape[:1] == (rows.real.size,):
                tensor.register_hook(watch)
        if not watched and torch.is_grad_enabled():
            self._refuse("no gradient reaches the decoder, so nothing shows whether the loss reads the padding")
        return output


def _grown(limits: Packed | None, batch: Packed) -> Packed:
    """Limits that `batch` is within too. They are powers of two and never shrink, so that few graphs are made."""
    records = 1 << batch.records.bit_length()
    longest = 1 << (batch.longest - 1).bit_length()
    if limits is None:
        return Packed(records, longest)
    return Packed(max(records, limits.records), max(longest, limits.longest))


def _named(inputs: Any) -> dict[str, Tensor]:
    named = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    found = {name: named[name] for name in _INPUTS if isinstance(named.get(name), Tensor)}
    tokens = found.get("input_ids")
    usable = tokens is not None and tokens.numel() and not tokens.is_floating_point()
    return found if usable and all(tensor.ndim == 2 for tensor in found.values()) else {}


def _on_host(tensor: Any, shape: torch.Size) -> np.ndarray | None:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.shape != shape:
        return None
    return np.from_dlpack(tensor.detach().long())  # it can only view host memory, so it can never wait for a GPU


def _gets_the_batch(batch: _Batch, arguments: dict[str, Any]) -> bool:
    if arguments.get("use_cache") or "past_key_values" in arguments:
        return False
    if set(batch.given) != set(_INPUTS) & set(arguments):
        return False
    shape = batch.given["input_ids"][0].shape
    return all(
        arguments[name] is tensor and private.version(tensor) == version
        for name, (tensor, version) in batch.given.items()
    ) and all(tensor.shape in ((), shape, (1, shape[1])) for tensor in tensors_in(arguments))


def _apply(target: Transformed) -> None:
    if not target.optimizer:
        return
    target.unpadding = unpadding = target.unpadding or Unpadding(target)
    decoder = unpadding.decoder
    if decoder is None:
        return
    if unpadding.is_on:
        target.patches.scopes.append(decoder.taking_cu_seqlens)
    plain = forward_of(*decoder)
    names = list(inspect.signature(getattr(*decoder)).parameters)

    def decode(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or module is not decoder.module or len(args) >= max(2, len(names)):
            return plain(module, *args, **kwargs)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        return unpadding.decode(functools.partial(plain, module), {k: v for k, v in given.items() if v is not None})

    target.patches.set_forward(decoder.module, decode, decoder.method)


UNPAD = Technique("fusion", _apply)
