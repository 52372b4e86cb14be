"""Ulysses attention, which is how attention works under context parallelism (DeepSpeed Ulysses, Jacobs et al., 2023).

Each of the C context ranks runs a block on its own S/C positions; parallel/sequence/split.py shards them. Attention is
the only part of a block that needs the other positions, and its heads are independent of each other. So an all-to-all
swaps the sharding of the sequence for a sharding of the heads, and a second one swaps it back. For a batch B and N
heads of size D:

    query, key and value    (B, N, S/C, D)    all heads, this rank's positions
    all-to-all              (B, N/C, S, D)    this rank's heads, all positions
    the model's attention   (B, S, N/C, D)
    all-to-all              (B, S/C, N, D)    all heads, this rank's positions

The model's own attention function runs unchanged, on full sequences. So any mask, sliding window or kernel is right as
it is, which ring attention cannot offer. The price is that C has to divide N. Under tensor parallelism, N is the
number of heads on one tensor rank.

The sequence was padded so that C divides it. That padding is trimmed after the first all-to-all and appended again
before the second, so the mask fits as the model made it.

The model's code is not edited. While it runs, `UlyssesAttention.patched` wraps the attention functions that it calls:
those that transformers' attention interface hands out, or else `scaled_dot_product_attention` and `varlen_attention`.
To support another function, add a wrapper beside `_sdpa`, and list it in `_find_patch_sites`. The wrappers run inside
compiled blocks, so they have to stay traceable by torch.compile. Autograd derives the backward pass.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.kernels.varlen_attention import varlen_attention
from optforge.parallel.sequence.hidden_states import Arguments
from optforge.parallel.sequence.split import SequenceSplit
from optforge.runtime.collectives import padded, trimmed
from optforge.techniques.patches import Patches

_TORCH_SDPA = F.scaled_dot_product_attention

Function = Callable[..., Any]


class _PatchSite(NamedTuple):
    """An attribute through which the model finds an attention function."""

    owner: object  # a Python module, or transformers' attention interface
    name: str
    wrapper: Function  # It takes the plain function, and then that function's arguments.


class UlyssesAttention:
    """Puts the two all-to-alls around a model's attention calls.

    Args:
        split: The context ranks, the model's blocks, and how the sequence is sharded at each moment.
    """

    def __init__(self, split: SequenceSplit) -> None:
        self.split = split
        self.ranks = split.context
        self.on_call: Callable[[], None] | None = None  # The parity check counts the attention calls with this.
        self._sites = self._find_patch_sites()
        self._wrapped: dict[Function, Function] = {}  # A new wrapper at each step would make torch.compile recompile.
        self._is_patched = False

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Replaces the attention functions in the whole process, for a forward or a backward pass. It may be nested."""
        with Patches() as patches:
            if not self._is_patched:
                patches.set_attribute(self, "_is_patched", True)
                for site in self._sites:
                    plain = getattr(site.owner, site.name)
                    wrapped = self._wrapped.setdefault(plain, functools.partial(site.wrapper, plain))
                    patches.set_attribute(site.owner, site.name, wrapped)
            yield

    def _find_patch_sites(self) -> list[_PatchSite]:
        """Looks through the Python modules that define the blocks' classes."""
        source_names = {type(module).__module__ for block in self.split.blocks for module in block.modules()}
        sources = [sys.modules[name] for name in source_names if name in sys.modules]

        # transformers' functions call torch's in turn, so patching both would run the all-to-alls twice.
        for source in sources:
            interface = vars(source).get("ALL_ATTENTION_FUNCTIONS")
            if hasattr(interface, "get_interface"):
                return [_PatchSite(interface, "get_interface", self._get_interface)]

        # A source may have imported a function by its name, so patching torch.nn.functional is not enough.
        sites = []
        for source in {F, *sources}:
            for name, value in vars(source).items():
                if value is _TORCH_SDPA:
                    sites.append(_PatchSite(source, name, self._sdpa))
                elif value is varlen_attention:
                    sites.append(_PatchSite(source, name, self._varlen_attention))
        return sites

    def _sdpa(self, plain: Function, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps `scaled_dot_product_attention`, whose output is (batch, heads, positions, size)."""
        if not self._starts_sharded_call() or query.ndim != 4:
            return plain(query, key, value, *args, **kwargs)
        args, kwargs = self._with_local_masks(query.shape[1], args, kwargs)
        query, key, value = self._scatter_heads(query, key, value)
        output = plain(query, key, value, *args, **kwargs)
        return self._gather_heads(output.transpose(1, 2)).transpose(1, 2)

    def _varlen_attention(
        self, plain: Function, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Wraps `varlen_attention`, whose output is (batch, positions, heads, size). cu_seqlens needs no change."""
        if not self._starts_sharded_call():
            return plain(query, key, value, *args, **kwargs)
        query, key, value = self._scatter_heads(query, key, value)
        return self._gather_heads(plain(query, key, value, *args, **kwargs))

    def _get_interface(self, plain: Function, *args: Any, **kwargs: Any) -> Function:
        """Wraps whichever function transformers looks up: eager, sdpa, flash or flex attention."""
        return functools.partial(self._transformers_attention, plain(*args, **kwargs))

    def _transformers_attention(
        self, plain: Function, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Wraps a function that returns an output of (batch, positions, heads, size), and the attention weights."""
        if not self._starts_sharded_call():
            return plain(module, query, key, value, *args, **kwargs)
        heads = query.shape[1]
        query, key, value = self._scatter_heads(query, key, value)

        local_module = _LocalAttentionModule(module, queries_per_key=query.shape[1] // key.shape[1])
        sinks = getattr(module, "sinks", None)  # gpt-oss learns one attention sink for each head.
        if sinks is not None:
            local_module.sinks = self.ranks.local_chunk(sinks, 0)
            if "s_aux" in kwargs:
                kwargs["s_aux"] = local_module.sinks
        args, kwargs = self._with_local_masks(heads, args, kwargs)

        output = plain(local_module, query, key, value, *args, **kwargs)[0]
        return self._gather_heads(output), None

    def _starts_sharded_call(self) -> bool:
        """Reports the call to `on_call`. Returns false if the running block has full sequences, as in `generate`."""
        if self.on_call is not None:
            self.on_call()
        return self.split.padding is not None

    def _scatter_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Takes each of the three from (B, N, S/C, D) to (B, N/C, S, D), in a single all-to-all."""
        ranks = self.ranks.size
        self._check_ranks_divide(query.shape[1])

        # With grouped queries there may be too few key heads to go round. Two key heads on four ranks are each
        # repeated twice, so that every rank gets the one that its queries use.
        repeats = ranks // math.gcd(ranks, key.shape[1])
        if repeats > 1:
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)

        if self.split.layout.full_sequence_modules:  # Every rank has all positions already; see full_sequence.py.
            return [self.ranks.local_chunk(tensor, 1) for tensor in (query, key, value)]

        # The three need one dtype to be sent together, and rotary embeddings may have left two of them in fp32.
        device_type = query.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype

        # The destination goes first and the positions second, so the received chunks form the sequence with no copy.
        outgoing = []
        for tensor in (query, key, value):
            by_destination = tensor.to(dtype).unflatten(1, (ranks, -1))  # (B, C, N/C, S/C, D)
            outgoing.append(by_destination.permute(1, 3, 0, 2, 4))  # (C, S/C, B, N/C, D)
        message = torch.cat([tensor.flatten(3) for tensor in outgoing], 3)  # (C, S/C, B, features of all three)

        received = self.ranks.all_to_all(message).flatten(0, 1)  # (S + padding, B, features of all three)
        received = trimmed(received, 0, self.split.padding or 0)

        head_shapes = [tensor.shape[3:] for tensor in outgoing]
        parts = received.split([heads * size for heads, size in head_shapes], 2)
        results = []
        for part, head_shape in zip(parts, head_shapes, strict=True):
            by_head = part.unflatten(2, head_shape)  # (S, B, N/C, D)
            results.append(by_head.permute(1, 2, 0, 3))
        return results

    def _gather_heads(self, output: Tensor) -> Tensor:
        """Takes attention's output from (B, S, N/C, D) to (B, S/C, N, D)."""
        if self.split.layout.full_sequence_modules:  # The module goes on with all positions.
            return self.ranks.all_gather(output, 2)
        output = padded(output, 1, self.split.padding or 0)
        by_destination = output.unflatten(1, (self.ranks.size, -1)).movedim(1, 0)  # (C, B, S/C, N/C, D)
        by_source = self.ranks.all_to_all(by_destination)
        return by_source.movedim(0, 2).flatten(2, 3)

    def _with_local_masks(self, heads: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Keeps this rank's heads of any mask or bias of (..., heads, positions, positions), such as ALiBi."""

        def local_heads(value: Any) -> Any:
            if isinstance(value, Tensor) and value.ndim >= 3 and value.shape[-3] == heads:
                return self.ranks.local_chunk(value, value.ndim - 3)
            return value

        local_args = tuple(local_heads(value) for value in args)
        local_kwargs = {name: local_heads(value) for name, value in kwargs.items()}
        return local_args, local_kwargs

    def _check_ranks_divide(self, heads: int) -> None:
        ranks = self.ranks.size
        if heads % ranks == 0:
            return
        valid = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
        whose = " of each tensor rank" if self.split.tensor.size > 1 else ""
        raise RecipeError(f"context_parallel={ranks} does not divide the {heads} heads{whose}. Use one of: {valid}.")


class _LocalAttentionModule:
    """Stands for an attention module in transformers' functions, with the attributes that fit this rank's heads."""

    sinks: Tensor

    def __init__(self, module: nn.Module, queries_per_key: int) -> None:
        self.module = module
        self.num_key_value_groups = queries_per_key

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)
