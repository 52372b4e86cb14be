"""Keeps records apart in the layers that varlen attention does not reach, while the rest of the model stays unpadded.

A *mixer* is a layer in which positions meet without transformers' attention functions: linear attention, a state space
layer, a convolution, or an attention module with code of its own. finding.py finds them. Each is served in one of two
ways:

- It is *told* where the records begin, by the `seq_idx` and `cu_seq_lens_q` that `transformers` defines for that, and
  runs once on the whole row (told_kernels.py). This needs nothing from the host, so it compiles, and suits a CUDA
  graph.
- It is given its records *apart*, in groups of similar lengths (apart.py). This suits any code.

The decoder's own code hands a mixer no cu_seqlens, so the records of the running call are kept here. A checkpointed
block runs again in the backward pass, perhaps after other calls. So a hook on the decoder's output brings its records
back when the gradient arrives there.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.kernels.varlen_attention import is_varlen_mask
from optforge.runtime.scattered import Scattered
from optforge.runtime.trees import tensors_in
from optforge.techniques.mixers import private
from optforge.techniques.mixers.apart import as_arguments, call_with, is_dense_mask, join_outputs, split_arguments
from optforge.techniques.mixers.finding import Mixer
from optforge.techniques.mixers.records import Records, Regrouping, group_records, padding_worth_a_call
from optforge.techniques.mixers.stand_ins import StandIn, stand_ins_in, standing_in, told_about
from optforge.techniques.patches import Forward, Patches, forward_of


class Mixers:
    """The mixers of one decoder. It changes nothing until `keep_apart` names them.

    Args:
        decoder: The module in which the mixers' names are looked up.
        patches: Where the changes are noted, so that they can be taken back.
    """

    def __init__(self, decoder: nn.Module, patches: Patches) -> None:
        self._decoder = decoder
        self._patches = patches
        self._mixers: dict[str, Mixer] = {}
        self._are_known = False
        self._stand_ins: list[StandIn] = []
        self._records: Records | None = None
        self._regroupings: dict[tuple[Any, ...], Regrouping] = {}  # All layers of a pass share these.
        # Compiled blocks share their code only if their layers share a function.
        self._forwards: dict[tuple[Forward, Mixer], Forward] = {}

    @property
    def needs_host_lengths(self) -> bool:
        """Whether some layer is given its records apart, which `Records.lengths` is needed for."""
        return not all(mixer.is_told for mixer in self._mixers.values())

    def keep_apart(self, found: dict[str, Mixer]) -> None:
        """Patches the layers that `find_mixers` has found, unless they are patched already."""
        self._are_known = True
        for name, mixer in found.items():
            if name in self._mixers:
                continue
            self._mixers[name] = mixer
            module = self._decoder.get_submodule(name)
            plain = forward_of(module)
            if (plain, mixer) not in self._forwards:
                self._forwards[plain, mixer] = self._told(plain) if mixer.is_told else self._apart(plain, mixer)
                if mixer.is_told:
                    self._use_stand_ins(module)
            self._patches.set_forward(module, self._forwards[plain, mixer])

    def call(self, decode: Callable[[], Any], records: Records | None) -> Any:
        """Returns `decode()`, in which the mixers keep `records` apart. With None they run as they are."""
        if self._are_known and not self._mixers:
            return decode()
        outer_records = self._records
        self._set_records(records)
        try:
            with standing_in(self._stand_ins):
                output = decode()
        finally:
            self._set_records(outer_records)

        for tensor in tensors_in(output):
            with_graph = tensor.shard.local if isinstance(tensor, Scattered) else tensor
            if with_graph.grad_fn is not None:
                with_graph.register_hook(functools.partial(self._enter_backward_pass, records))
        return output

    def _enter_backward_pass(self, records: Records | None, _gradient: Tensor) -> None:
        self._set_records(records)
        private.after_this_backward_pass(functools.partial(self._set_records, None))

    def _set_records(self, records: Records | None) -> None:
        if records is not self._records:
            self._records = records
            self._regroupings.clear()

    def _use_stand_ins(self, mixer: nn.Module) -> None:
        stand_ins = stand_ins_in(mixer)
        self._stand_ins += stand_ins
        self._patches.scopes.append(lambda: standing_in(stand_ins))  # A compiled block may be recomputed eagerly.

    def _told(self, plain: Forward) -> Forward:
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            records = self._records
            if records is None:
                return plain(module, *args, **kwargs)
            args, kwargs = _without_leading_pads(args, kwargs, records)
            args = tuple(None if is_varlen_mask(value) else value for value in args)
            kwargs = {name: None if is_varlen_mask(value) else value for name, value in kwargs.items()}
            rows, length = _token_input(args, kwargs).shape[:2]
            kwargs.update(told_about(records, rows, length))
            if torch.compiler.is_compiling():
                return plain(module, *args, **kwargs)
            with standing_in(self._stand_ins):
                return plain(module, *args, **kwargs)

        return forward

    def _apart(self, plain: Forward, mixer: Mixer) -> Forward:
        @torch.compiler.disable(reason="this layer is given its records apart")
        def in_groups(module: nn.Module, records: Records, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if records.lengths is None:
                raise RecipeError(
                    f"{type(module).__name__} has to be given its records apart, which a CUDA graph cannot do. "
                    "Use cuda_graphs=none, or data.pack=false."
                )
            args, kwargs = _without_leading_pads(args, kwargs, records)
            arguments = as_arguments(args, kwargs)
            inputs = _token_input(args, kwargs)

            most_padding: int | None = padding_worth_a_call(inputs.device) if mixer.is_causal else 0
            if any(is_dense_mask(value, inputs.shape[1]) for value in arguments.values()):
                most_padding = None
            regrouping = self._regrouping(records.lengths, inputs, most_padding)
            calls = split_arguments(arguments, regrouping, mixer.mask_form)
            outputs = [call_with(functools.partial(plain, module), call) for call in calls]
            return join_outputs(outputs, regrouping, module.parameters())

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self._records is None:
                return plain(module, *args, **kwargs)
            return in_groups(module, self._records, args, kwargs)

        return forward

    def _regrouping(self, record_lengths: tuple[int, ...], inputs: Tensor, most_padding: int | None) -> Regrouping:
        rows, length = inputs.shape[:2]
        key = (rows, length, most_padding)
        if key not in self._regroupings:
            lengths = np.array(record_lengths)
            groups = group_records(lengths.cumsum() - lengths, lengths, most_padding)
            self._regroupings[key] = Regrouping(groups, (rows, length), inputs.device)
        return self._regroupings[key]


def _token_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Returns a mixer's hidden states, or its token ids. They are its first tensor."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            return value
    raise ValueError("A mixer was called without a tensor.")


def _without_leading_pads(
    args: tuple[Any, ...], kwargs: dict[str, Any], records: Records
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Zeroes the hidden states of the leading pads, as a mixer does by its 2D mask in a padded batch."""
    inputs = _token_input(args, kwargs)
    if records.attending is None or inputs.ndim != 3:
        return args, kwargs
    is_attending = torch.arange(inputs.shape[1], device=inputs.device) < records.attending
    zeroed = inputs * is_attending[:, None]
    args = tuple(zeroed if value is inputs else value for value in args)
    return args, {name: zeroed if value is inputs else value for name, value in kwargs.items()}
