"""Attention under context_parallel: the ranks trade their positions of all heads for all positions of some.

So any mask, window or kernel is right as it is (DeepSpeed Ulysses, Jacobs et al., 2023).
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.kernels.varlen_attention import varlen_attention
from optforge.parallel.model_parallel.sequence_parallel import SequenceSplit
from optforge.runtime.collectives import padded, trimmed
from optforge.techniques.patches import Patches

_TORCH_ATTENTION = F.scaled_dot_product_attention


class UlyssesAttention:
    """Stands in for the attention functions while the model runs."""

    def __init__(self, split: SequenceSplit) -> None:
        self.split, self.ranks = split, split.context
        self.on_call: Callable[[], None] | None = None
        sources = {sys.modules.get(type(module).__module__) for block in split.blocks for module in block.modules()}
        spaces = [vars(source) for source in sources if source]
        interfaces = (space.get("ALL_ATTENTION_FUNCTIONS") for space in spaces)
        self._interface: Any = next((each for each in interfaces if hasattr(each, "get_interface")), None)
        self._names = [  # a function may have been imported by its name
            (source, name, self._by_record if value is varlen_attention else self._as_torch)
            for source in {F, *sources} - {None}
            for name, value in vars(source).items()
            if value is _TORCH_ATTENTION or value is varlen_attention
        ]
        self._wrappers: dict[Any, Any] = {}  # the same each time, or the compiler would start anew
        self._is_in_place = False

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with Patches() as patches:
            if not self._is_in_place:
                patches.set_attribute(self, "_is_in_place", True)
                places = [(self._interface, "get_interface", self._find)] if self._interface else self._names
                for owner, name, wrapper in places:
                    plain = getattr(owner, name)
                    own = self._wrappers.setdefault(plain, functools.partial(wrapper, plain))
                    patches.set_attribute(owner, name, own)
            yield

    def _find(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(self._as_transformers, plain(*args, **kwargs))

    def _as_transformers(
        self, plain: Any, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._trades():
            return plain(module, query, key, value, *args, **kwargs)
        heads = query.shape[1]
        query, key, value = self._to_heads(query, key, value)
        seen = _OwnHeads(module, query.shape[1] // key.shape[1])
        if (sinks := getattr(module, "sinks", None)) is not None:
            seen.sinks = self.ranks.own(sinks, 0)
            kwargs |= {"s_aux": seen.sinks} if "s_aux" in kwargs else {}
        args, kwargs = self._own_masks(heads, args, kwargs)
        return self._to_positions(plain(seen, query, key, value, *args, **kwargs)[0]), None

    def _as_torch(self, plain: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self._trades() or query.ndim != 4:
            return plain(query, key, value, *args, **kwargs)
        args, kwargs = self._own_masks(query.shape[1], args, kwargs)
        mixed = plain(*self._to_heads(query, key, value), *args, **kwargs)
        return self._to_positions(mixed.transpose(1, 2)).transpose(1, 2)

    def _by_record(self, plain: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Tensor:
        if not self._trades():
            return plain(query, key, value, *args)
        return self._to_positions(plain(*self._to_heads(query, key, value), *args))

    def _trades(self) -> bool:
        if self.on_call is not None:
            self.on_call()
        return self.split.padding is not None

    def _own_masks(self, heads: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def own(value: Any) -> Any:
            is_by_head = isinstance(value, Tensor) and value.ndim >= 3 and value.shape[-3] == heads
            return self.ranks.own(value, value.ndim - 3) if is_by_head else value

        return tuple(own(value) for value in args), {name: own(value) for name, value in kwargs.items()}

    def _to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """On (batch, heads, positions, size). The three travel together."""
        ranks, heads, kind = self.ranks.size, query.shape[1], query.device.type
        if heads % ranks:
            valid = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            whose = " of each tensor rank" if self.split.tensor.size > 1 else ""
            raise RecipeError(
                f"context_parallel={ranks} does not divide the {heads} heads{whose}. Use one of: {valid}."
            )
        if (repeats := ranks // math.gcd(ranks, key.shape[1])) > 1:  # ranks whose queries share a key each get it
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        if self.split.way.gathers_for_attention:
            return [self.ranks.own(each, 1) for each in (query, key, value)]
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
        parts = [each.to(dtype).unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4) for each in (query, key, value)]
        traded = self.ranks.trade(torch.cat([part.flatten(3) for part in parts], 3))
        whole = trimmed(traded.flatten(0, 1), 0, self.split.padding or 0)
        pieces = whole.split([part.shape[3] * part.shape[4] for part in parts], 2)
        return [p.unflatten(2, like.shape[3:]).permute(1, 2, 0, 3) for p, like in zip(pieces, parts, strict=True)]

    def _to_positions(self, mixed: Tensor) -> Tensor:
        """On (batch, positions, heads, size)."""
        if self.split.way.gathers_for_attention:
            return self.ranks.gather(mixed, 2)
        parts = padded(mixed, 1, self.split.padding or 0).unflatten(1, (self.ranks.size, -1)).movedim(1, 0)
        return self.ranks.trade(parts).movedim(0, 2).flatten(2, 3)


class _OwnHeads:
    """An attention module as transformers' functions should see it."""

    sinks: Tensor

    def __init__(self, module: nn.Module, groups: int) -> None:
        self.module, self.num_key_value_groups = module, groups

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)
