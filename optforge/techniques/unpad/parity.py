"""The parity check of unpadding: does this model give the same outputs when its records are laid end to end?

Varlen attention keeps records apart in attention alone. A model whose positions also meet elsewhere, as in a
convolution or a state space layer, or one that ignores position_ids, would mix its records with no error. So a copy of
the decoder (tracing/parity.py) runs three records of 5, 8 and 3 tokens both ways, and the outputs are compared. The
check needs no collective, and every rank reaches the same answer.

If varlen attention alone is not enough, the layers that mix positions in another way are looked for (mixers/), and the
check is made again with those kept apart. If that fails too, the attention modules join them. Each attempt is also made
with the other ways in which the decoder might number its tokens (numbering.py).
"""

import contextvars
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError
from optforge.kernels.private import outside_the_step
from optforge.kernels.varlen_attention import VarlenMask, varlen_mask
from optforge.runtime.trees import tensors_in
from optforge.runtime.world import tracing_alone
from optforge.techniques.blocks import find_blocks
from optforge.techniques.experts import group_all_experts
from optforge.techniques.experts.adapters import adapter_wrappers
from optforge.techniques.mixers.finding import Mixer, find_mixers
from optforge.techniques.mixers.mixers import Mixers
from optforge.techniques.patches import Patches
from optforge.techniques.unpad.attention import AttentionCall, attend_by_record, scales_by_column, watching_attention
from optforge.techniques.unpad.decoder import Decoder
from optforge.techniques.unpad.kernel_checks import USUAL_HEAD_SIZES, Feature, HeadSizes
from optforge.techniques.unpad.numbering import CountedTokens, Numbering, numberings_for
from optforge.techniques.unpad.rows import Apart, Callee, Form, Full, Packed, Padded, Rows
from optforge.techniques.unpad.shared_prefixes import SharedPrefixes
from optforge.techniques.unpad.varlen_masks import UnsupportedAttentionError
from optforge.tracing.parity import Mismatch, ModelCopy, compare, random_values

_LENGTHS = (5, 8, 3)
_PACKED = Packed(records=len(_LENGTHS), longest=max(_LENGTHS), lengths=_LENGTHS)
_RECORDS_MIX = "its records reach each other outside of attention, or it does not follow position_ids"


class _Outputs(NamedTuple):
    """The decoder's hidden states from two runs that have to agree."""

    expected: Tensor
    found: Tensor


# A plan traces one model under many recipes, and builds it anew for each.
_results_in_traces: dict[tuple[type, str, str, str], Mismatch | None] = {}


class UnpadParityCheck:
    """Holds a copy of a decoder, on which each check runs when it is first asked for.

    Args:
        decoder: The decoder, before any technique has changed it.

    Attributes:
        needs_positions: Whether a layer reads a token's index in the row, and so has to be told its position.
        mixers: The layers that have to be kept apart, once a padded or a packed form has passed its check.
        numbering: How the decoder numbers its tokens, if not by position_ids from zero. It is found with `mixers`.
        features: What the layers add to causal attention, as far as the checks have run.
        longest_record: The most tokens that a record may have. It is finite for a window that is in no mask.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.needs_positions = any(scales_by_column(module) for module in decoder.module.modules())
        self.mixers: dict[str, Mixer] = {}
        self.numbering: Numbering | None = None
        self._has_sought_mixers = False
        self.features: set[Feature] = set()
        self.longest_record = math.inf
        self._decoder = decoder
        self._results: dict[str, Mismatch | None] = {}
        self._checked_functions: set[Callable[..., Any]] = set()
        self._copy: ModelCopy | Mismatch
        try:
            self._copy = ModelCopy(decoder.module)
        except RecipeError as error:  # The model still trains, with its padding.
            self._copy = Mismatch(str(error).strip())

    def callee(self, decoder: Decoder, forward: Callable[..., Any], mixers: Mixers | None) -> Callee:
        """Returns the decoder or its copy in the form in which rows call it."""
        source = type(decoder.module).__module__ if decoder.is_from_transformers else None
        return Callee(forward, self.needs_positions, mixers, source, self.numbering, decoder.module)

    def mismatch_with_varlen(self, form: Form) -> Mismatch | None:
        """Returns why varlen attention would change the outputs for a batch of this `form`, or None if it would not."""
        if form == "full":
            return self._check(form, self._full_with_and_without_varlen)
        if not self._has_sought_mixers and not isinstance(self._copy, Mismatch):
            self._has_sought_mixers = True
            self._seek_mixers()
        if form == "packed":
            return self._check(form, self._alone_and_packed_with_varlen)
        return self._check(form, functools.partial(self._padded_and_unpadded, form=form))

    def mismatch_with_shared_prefixes(self) -> Mismatch | None:
        """Returns why computing a shared prefix once would change the outputs, or None. "right" has to have passed."""
        if self.mixers:
            return Mismatch("some of its layers mix positions without attention")
        return self._check("shared prefixes", self._with_and_without_sharing)

    def mismatch_when_apart(self, form: Form) -> Mismatch | None:
        """Returns why the outputs would change if the whole decoder were given its records apart, or None."""
        return self._check(f"{form}, apart", functools.partial(_together_and_apart, form=form))

    def mismatch_when_packed(self) -> Mismatch | None:
        """Returns why the model, with its own attention, would mix the records of a packed row, or None."""
        if self.needs_positions:  # The records of a check are too short to show this.
            return Mismatch("it scales attention by a token's index in the row")
        return self._check("packed without varlen", _alone_and_packed)

    @functools.cached_property
    def heads_with_dropout(self) -> set[HeadSizes]:
        """The head sizes of every attention call that has dropout in training. They are found by running the copy."""
        if isinstance(self._copy, Mismatch):
            return set()
        try:
            with self._runnable_copy() as decoder, _DropoutWatcher() as watcher:
                decoder.module.train()
                self._with_varlen(decoder, _PACKED, _packed_row(_random_tokens()))
        except Exception:  # The model's own code may raise anything. It then has to be assumed to have dropout.
            return {USUAL_HEAD_SIZES}
        return watcher.head_sizes

    def _seek_mixers(self) -> None:
        """Keeps the fewest layers apart with which a batch that is padded on the right passes its check."""
        self._results["right"] = self._seek_numbering()
        for with_attention in (False, True):
            if self._results["right"] is None:
                return
            try:
                with self._runnable_copy() as decoder:
                    also = _attention_modules(decoder) if with_attention else []
                    run = functools.partial(_run_on_tokens, decoder)
                    self.mixers = find_mixers(decoder.module, run, also)
            except Exception:  # The model's own code may raise anything, and the first mismatch stands.
                continue
            if self.mixers and self._seek_numbering() is None:
                self._results["right"] = None
                return
            self.mixers = {}

    def _seek_numbering(self) -> Mismatch | None:
        """Keeps the first numbering that passes with padding on the right, or returns the mismatch without one."""
        assert isinstance(self._copy, ModelCopy)
        check = functools.partial(self._padded_and_unpadded, form="right")
        mismatch = self._run_check(check)
        if mismatch is None:
            return None
        for numbering in numberings_for(self._copy.model, find_blocks(self._copy.model)):
            self.numbering = numbering
            if self._run_check(check) is None:
                return None
        self.numbering = None
        return mismatch

    def _check(self, name: str, run_both_ways: Callable[[Decoder], _Outputs]) -> Mismatch | None:
        if isinstance(self._copy, Mismatch):
            return self._copy
        if name in self._results:
            return self._results[name]
        if not tracing_alone.get():
            self._results[name] = self._run_check(run_both_ways)
            return self._results[name]

        module = self._decoder.module
        key = (type(module), repr(getattr(module, "config", None)), self._decoder.attention, name)
        if key not in _results_in_traces:
            with outside_the_step():  # The empty context is one in which nothing is being traced.
                _results_in_traces[key] = contextvars.Context().run(self._run_check, run_both_ways)
        return _results_in_traces[key]

    def _run_check(self, run_both_ways: Callable[[Decoder], _Outputs]) -> Mismatch | None:
        try:
            with self._runnable_copy() as decoder:
                outputs = run_both_ways(decoder)
                return compare(outputs.expected, outputs.found, reason=_RECORDS_MIX)
        except UnsupportedAttentionError as error:
            return Mismatch(str(error))
        except Exception as error:  # The model's own code may raise anything.
            return Mismatch(f"it does not run record by record ({Mismatch.from_error(error)})")

    @contextmanager
    def _runnable_copy(self) -> Iterator[Decoder]:
        assert isinstance(self._copy, ModelCopy)
        decoder = Decoder(self._copy.model, self._decoder.method)
        if decoder.attention != self._decoder.attention:  # The recipe has changed it since the copy was made.
            cast(Any, decoder.module).set_attn_implementation(self._decoder.attention)
        with Patches() as patches, self._copy.with_random_weights(find_blocks(decoder.module)):
            if adapter_wrappers(decoder.module):  # PEFT would build a full delta of the experts, of many GiB.
                group_all_experts(decoder.module, patches)
            yield decoder

    def _tokens(self) -> Tensor:
        """Returns random tokens. If the numbering skips pads, a record holds one, so that this is checked too."""
        tokens = _random_tokens()
        if isinstance(self.numbering, CountedTokens):
            tokens[1, 4] = self.numbering.pad_id
        return tokens

    def _padded_and_unpadded(self, decoder: Decoder, form: Form) -> _Outputs:
        rows = _padded_rows(form)
        inputs = {"input_ids": self._tokens(), "attention_mask": torch.from_numpy(rows.real).long()}
        padded = _hidden_states(decoder.call(**inputs, **decoder.without_cache))
        unpadded = self._with_varlen(decoder, rows, inputs)
        return _Outputs(padded[rows.computed], unpadded[rows.computed])

    def _with_and_without_sharing(self, decoder: Decoder) -> _Outputs:
        rows = _padded_rows("right")
        tokens = _random_tokens()
        tokens[1, :3] = tokens[0, :3]
        inputs = {"input_ids": tokens, "attention_mask": torch.from_numpy(rows.real).long()}
        padded = _hidden_states(decoder.call(**inputs, **decoder.without_cache))
        shared = self._with_varlen(decoder, SharedPrefixes(rows, np.array([0, 3, 0])), inputs)
        return _Outputs(padded[rows.real], shared[rows.real])

    def _alone_and_packed_with_varlen(self, decoder: Decoder) -> _Outputs:
        tokens = self._tokens()
        return _Outputs(_each_alone(decoder, tokens), self._with_varlen(decoder, _PACKED, _packed_row(tokens)))

    def _full_with_and_without_varlen(self, decoder: Decoder) -> _Outputs:
        inputs = {"input_ids": _random_tokens()}
        with_own_attention = _hidden_states(decoder.call(**inputs, **decoder.without_cache))
        return _Outputs(with_own_attention, self._with_varlen(decoder, Full(max(_LENGTHS)), inputs))

    def _with_varlen(self, decoder: Decoder, rows: Rows | SharedPrefixes, inputs: dict[str, Tensor]) -> Tensor:
        with decoder.taking_cu_seqlens(), watching_attention(self._on_attention), Patches() as patches:
            mixers = Mixers(decoder.module, patches)
            mixers.keep_apart(self.mixers)
            callee = self.callee(decoder, decoder.call, mixers)
            return _hidden_states(rows.call(callee, inputs | decoder.without_cache))

    def _on_attention(self, call: AttentionCall) -> None:
        """Notes what the layer needs of a kernel, and checks its attention function."""
        if isinstance(call.mask, VarlenMask) and call.mask.window is not None:
            self.features.add("windows")
        if not _makes_masks_through_transformers(call.module):
            self.longest_record = self._decoder.window
        if call.options.get("softcap") is not None:
            self.features.add("a softcap")
        if call.options.get("s_aux") is not None:
            self.features.add("sinks")
        if call.function not in self._checked_functions and not call.module.training:
            _check_attention_function(call)
            self._checked_functions.add(call.function)


def _makes_masks_through_transformers(module: Any) -> bool:
    """Whether a family asks transformers for its masks. If it builds its own, their window cannot be read."""
    names = vars(sys.modules[type(module).__module__])
    return any(name.startswith("create_") and name.endswith("_mask") for name in names)


def _check_attention_function(call: AttentionCall) -> None:
    """Compares a function with varlen attention on large scores. Those of random weights would hide a softcap."""
    query, key, value = (random_values(1, each.shape[1], 6, each.shape[3]) for each in call.operands)
    query = 20 * query.flip(2)
    causal = torch.full((1, 1, 6, 6), -torch.inf).triu(1)
    options = {name: value for name, value in call.options.items() if name != "position_ids"}
    expected, _ = call.function(call.module, query, key, value, causal, **options)
    found = attend_by_record(query, key, value, varlen_mask(torch.tensor([0, 6]), 6), options)
    if compare(expected, found):
        raise UnsupportedAttentionError("its attention function computes more than a softmax with a softcap and sinks")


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


def _attention_modules(decoder: Decoder) -> list[str]:
    """Returns the names of the modules that look up one of transformers' attention functions."""
    names = []
    for name, module in decoder.module.named_modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
            names.append(name)
    return names


def _run_on_tokens(decoder: Decoder, tokens: Tensor) -> Any:
    return decoder.call(input_ids=tokens, **decoder.without_cache)


def _together_and_apart(decoder: Decoder, form: Form) -> _Outputs:
    tokens = _random_tokens()
    callee = Callee(decoder.call)
    if form == "packed":
        row = _packed_row(tokens)
        apart = Apart.of_packed(row["position_ids"].numpy()).call(callee, row | decoder.without_cache)
        return _Outputs(_each_alone(decoder, tokens), _hidden_states(apart))

    rows = _padded_rows(form)
    inputs = {"input_ids": tokens, "attention_mask": torch.from_numpy(rows.real).long(), **decoder.without_cache}
    apart = Apart.of_padded(rows).call(callee, inputs)
    if form == "right":  # Such padding may be inferred from the labels, which is right only for a causal model.
        del inputs["attention_mask"]
    together = decoder.call(**inputs)
    return _Outputs(_hidden_states(together)[rows.computed], _hidden_states(apart)[rows.computed])


def _padded_rows(form: Form) -> Padded:
    real = _real_tokens() if form == "right" else _real_tokens().flip(1)
    return Padded(real.numpy(), runs_leading_pads=form != "left without leading pads")


def _alone_and_packed(decoder: Decoder) -> _Outputs:
    tokens = _random_tokens()
    packed = _hidden_states(decoder.call(**_packed_row(tokens), **decoder.without_cache))
    return _Outputs(_each_alone(decoder, tokens), packed)


def _each_alone(decoder: Decoder, tokens: Tensor) -> Tensor:
    alone = []
    for row, length in zip(tokens, _LENGTHS, strict=True):
        alone.append(_hidden_states(_run_on_tokens(decoder, row[None, :length])))
    return torch.cat(alone, 1)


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
