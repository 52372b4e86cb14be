"""The parity check of unpadding: does this model give the same outputs when its records are laid end to end?

Varlen attention keeps records apart in attention alone. A model whose positions also meet elsewhere, as in a
convolution or a state space layer, or one that ignores position_ids, would mix its records with no error. So a copy of
the decoder (tracing/parity.py) runs three records of 5, 8 and 3 tokens both ways, and the outputs are compared. The
check needs no collective, and every rank reaches the same answer.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError
from optforge.runtime.trees import tensors_in
from optforge.techniques.blocks import find_blocks
from optforge.techniques.unpad.decoder import Decoder
from optforge.techniques.unpad.kernel_checks import USUAL_HEAD_SIZES, HeadSizes
from optforge.techniques.unpad.rows import Form, Packed, Padded
from optforge.tracing.parity import Mismatch, ModelCopy, compare

_LENGTHS = (5, 8, 3)
_RECORDS_MIX = "its records reach each other outside of attention, or it does not follow position_ids"


class _Outputs(NamedTuple):
    """The decoder's hidden states from two runs that have to agree."""

    expected: Tensor
    found: Tensor


class UnpadParityCheck:
    """Holds a copy of a decoder, on which each check runs when it is first asked for.

    Args:
        decoder: The decoder, before any technique has changed it.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._method = decoder.method
        self._results: dict[str, Mismatch | None] = {}
        self._copy: ModelCopy | Mismatch
        try:
            self._copy = ModelCopy(decoder.module)
        except RecipeError as error:  # The model still trains, with its padding.
            self._copy = Mismatch(str(error).strip())

    def mismatch_with_varlen(self, form: Form) -> Mismatch | None:
        """Returns why varlen attention would change the outputs for a batch of this `form`, or None if it would not."""
        if form == "packed":
            return self._check(form, _packed_with_and_without_varlen)
        return self._check(form, functools.partial(_padded_and_unpadded, on_left=form == "left"))

    def mismatch_when_packed(self) -> Mismatch | None:
        """Returns why the model, with its own attention, would mix the records of a packed row, or None."""
        return self._check("packed without varlen", _alone_and_packed)

    @functools.cached_property
    def heads_with_dropout(self) -> set[HeadSizes]:
        """The head sizes of every attention call that has dropout in training. They are found by running the copy."""
        if isinstance(self._copy, Mismatch):
            return set()
        try:
            with _runnable(self._copy), _DropoutWatcher() as watcher:
                self._copy.model.train()
                Decoder(self._copy.model, self._method).call(input_ids=_random_tokens())
        except Exception:  # The model's own code may raise anything. It then has to be assumed to have dropout.
            return {USUAL_HEAD_SIZES}
        return watcher.head_sizes

    def _check(self, name: str, run_both_ways: Callable[[Decoder], _Outputs]) -> Mismatch | None:
        if isinstance(self._copy, Mismatch):
            return self._copy
        if name not in self._results:
            try:
                with _runnable(self._copy):
                    outputs = run_both_ways(Decoder(self._copy.model, self._method))
                    self._results[name] = compare(outputs.expected, outputs.found, reason=_RECORDS_MIX)
            except Exception as error:  # The model's own code may raise anything.
                self._results[name] = Mismatch(f"it does not run record by record ({Mismatch.from_error(error)})")
        return self._results[name]


class _DropoutWatcher(TorchFunctionMode):
    """Records the head sizes of the calls of `scaled_dot_product_attention` that have dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.head_sizes: set[HeadSizes] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) == "scaled_dot_product_attention":
            names = ("query", "key", "value", "attn_mask", "dropout_p")
            given = dict(zip(names, args, strict=False)) | kwargs
            if given.get("dropout_p"):
                self.head_sizes.add(HeadSizes(given["query"].shape[-1], given["value"].shape[-1]))
        return func(*args, **kwargs)


def _runnable(copy: ModelCopy) -> AbstractContextManager[None]:
    return copy.with_random_weights(find_blocks(copy.model))


def _padded_and_unpadded(decoder: Decoder, on_left: bool) -> _Outputs:
    real = _real_tokens().flip(1) if on_left else _real_tokens()
    inputs = {"input_ids": _random_tokens(), "attention_mask": real.long(), **decoder.without_cache}
    rows = Padded(real.numpy())
    padded = _hidden_states(decoder.call(**inputs))
    with decoder.taking_cu_seqlens():
        unpadded = _hidden_states(rows.call(decoder.call, inputs))
    return _Outputs(padded[rows.computed], unpadded[rows.computed])


def _packed_with_and_without_varlen(decoder: Decoder) -> _Outputs:
    inputs = _packed_row(_random_tokens()) | decoder.without_cache
    rows = Packed(records=len(_LENGTHS), longest=max(_LENGTHS))
    with_own_attention = _hidden_states(decoder.call(**inputs))
    with decoder.taking_cu_seqlens():
        with_varlen = _hidden_states(rows.call(decoder.call, inputs))
    return _Outputs(with_own_attention, with_varlen)


def _alone_and_packed(decoder: Decoder) -> _Outputs:
    tokens = _random_tokens()
    alone = []
    for row, length in zip(tokens, _LENGTHS, strict=True):
        alone.append(_hidden_states(decoder.call(input_ids=row[None, :length])))
    packed = _hidden_states(decoder.call(**_packed_row(tokens), **decoder.without_cache))
    return _Outputs(torch.cat(alone, 1), packed)


def _random_tokens() -> Tensor:
    """Returns a row for each record. The lowest ids are left out, since they are often special tokens."""
    return torch.randint(3, 16, (len(_LENGTHS), max(_LENGTHS)))


def _real_tokens() -> Tensor:
    """Returns the attention mask of the records when they are padded on the right."""
    return torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]


def _packed_row(tokens: Tensor) -> dict[str, Tensor]:
    """Returns the records in one row, with position_ids that start again at each."""
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])
    return {"input_ids": tokens[_real_tokens()][None], "position_ids": positions[None]}


def _hidden_states(output: Any) -> Tensor:
    return tensors_in(output)[0]
