"""Gives each block this rank's positions, and the code around the blocks a stand-in for all of them.

So the model builds its masks and positions for whole sequences, as it always does.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.parallel.model_parallel import dropout_seeds
from optforge.runtime.collectives import Ranks, padded, trimmed
from optforge.runtime.scattered import Pieces, gathered, is_intact
from optforge.runtime.trees import map_tensors, tensors_in, with_tensors
from optforge.techniques.patches import Forward, Patches
from optforge.tracing.weightless import lacks_values

_BY_POSITION = re.compile(r"(Layer|RMS)Norm|^Dropout$")
_CACHES = ("use_cache", "cache", "past_key_values")

Place = tuple[Any, int]  # the number or name of one of a block's arguments, and one of the tensors in it


@dataclass(frozen=True)
class SequenceLayout:
    """How a model's sequence can be cut. A trial decides."""

    over_tensor: bool = False  # between the cut layers, as well as over the context ranks
    by_position: Mapping[Place, int] = field(default_factory=dict)  # the dimension in which those hold the positions
    gathers_for_attention: frozenset[str] = frozenset()  # the children of a block that have to see every position


class SequenceSplit:
    """Owns the hooks on the blocks, and what the running block needs to know of its sequence."""

    def __init__(self, blocks: list[nn.Module], tensor: Ranks, context: Ranks) -> None:
        self.blocks, self.tensor, self.context, self.way = blocks, tensor, context, SequenceLayout()
        self.is_on = False  # a direct call of the model, as by `generate`, gets whole sequences
        self.padding: int | None = None  # of the running block's sequence, or None if that is whole
        self._trains = self._in_decoder = False
        self._entered: list[tuple[Any, ...]] = []
        self._last: Pieces | None = None
        self._shared_seed: int | None = None

    @property
    def inner(self) -> Ranks:
        """Those that share a context rank's positions."""
        return self.tensor if self.way.over_tensor else Ranks()

    @property
    def count(self) -> int:
        return self.inner.size * self.context.size

    def attach(self, model: nn.Module, hooks: Patches) -> None:
        inside = {module for block in self.blocks for module in block.modules()}
        for block in self.blocks:
            hooks.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True))
            hooks.enter_context(block.register_forward_hook(self._leave))
            for name, child in block.named_children() if self.context.size > 1 else ():
                if list(child.children()):
                    before = functools.partial(self._before_attention, name)
                    hooks.enter_context(child.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(child.register_forward_hook(functools.partial(self._after_attention, name)))
        for module in model.modules():
            if module not in inside and _BY_POSITION.search(type(module).__name__):
                hooks.enter_context(module.register_forward_pre_hook(self._enter_by_position))
                hooks.enter_context(module.register_forward_hook(self._leave))

    def __deepcopy__(self, _: Any) -> "SequenceSplit":
        return self

    @contextmanager
    def running(self) -> Iterator[None]:
        before, depth = (self.is_on, self.padding, self._trains), len(self._entered)
        self.is_on, self._trains = True, torch.is_grad_enabled()
        try:
            yield
        finally:
            self.is_on, self.padding, self._trains = before
            self._last = self._shared_seed = None
            del self._entered[depth:]

    def begin_pass(self) -> None:
        """A pipeline's stage leaves its last block by an exception, and backward passes come in between."""
        self.padding = self._shared_seed = None
        self._entered.clear()

    def around_block(self, plain: Forward) -> Forward:
        """A checkpointed block runs again when the gradient of its output is there."""

        def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            output = plain(block, *args, **kwargs)
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(functools.partial(self._resume, self.padding))
            return output

        return run

    def around_decoder(self, plain: Forward) -> Forward:
        def decode(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", False):
                raise RecipeError("Each rank computes only some of the attention heads. Drop output_attentions.")
            was_on = self.is_on
            self.is_on = self._in_decoder = was_on and all(kwargs.get(name) in (None, False) for name in _CACHES)
            try:
                output = plain(module, *args, **kwargs)
                return self._with_whole_records(output) if isinstance(output, Mapping) and self._last else output
            finally:
                self.is_on, self._in_decoder, self._last = was_on, False, None

        return decode

    def sum_embeddings(self, partial: Tensor) -> Tensor:
        """In a known decoder only this rank's positions matter before the first block. The others are left at zero."""
        if not (self.is_on and self.padding is None and self.way.over_tensor and partial.ndim == 3):
            return self.tensor.sum(partial)
        length = partial.shape[1]
        own = self.tensor.sum_own(self.context.own(padded(partial, 1, -length % self.count), 1), 1)
        if not self._in_decoder:
            return Pieces(own, -length % self.count, self.tensor, self.context).stand_in()
        start = (self.context.rank * self.tensor.size + self.tensor.rank) * own.shape[1]
        return F.pad(own, (0, 0, start, (self.count - 1) * own.shape[1] - start))[:, :length]

    def gather_input(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a child of a block that has cut layers."""
        if self.padding is None or not self.way.over_tensor:
            return None
        return _with_hidden(self._gather_for_layers, args, kwargs)

    def sum_output(self, in_block: bool, has_dropout: bool, partial: Tensor) -> Tensor:
        if in_block and self.padding is not None and self.way.over_tensor:
            return self.tensor.sum_own(padded(partial, 1, self.padding if self.context.size == 1 else 0), 1)
        if has_dropout:
            self._draw_alike(partial)
        return self.tensor.sum(partial)

    def between_cut_layers(self, output: Tensor) -> Tensor:
        if self.is_on and (self.padding is None or not self.way.over_tensor):
            self._draw_apart(output)
        return output

    @torch.compiler.disable
    def _draw_apart(self, tensor: Tensor) -> None:
        if self._shared_seed is None and not lacks_values(tensor):
            self._shared_seed = dropout_seeds.next_seed()
            dropout_seeds.reseed(self._shared_seed + 1 + self.tensor.rank, tensor.device)

    @torch.compiler.disable
    def _draw_alike(self, tensor: Tensor) -> None:
        if self._shared_seed is not None:
            dropout_seeds.reseed(self._shared_seed, tensor.device)
        self._shared_seed = None

    def _gather_for_layers(self, hidden: Tensor) -> Tensor:
        kind = hidden.device.type  # the layers would cast it anyway, and this way half as much travels
        hidden = hidden.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else hidden
        whole = self.tensor.gather(hidden, 1)
        return trimmed(whole, 1, self.padding or 0).contiguous() if self.context.size == 1 else whole

    def _before_attention(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.padding is None or name not in self.way.gathers_for_attention:
            return None
        return _with_hidden(lambda own: Pieces(own, self.padding or 0, Ranks(), self.context).whole(), args, kwargs)

    def _after_attention(self, name: str, _: nn.Module, __: Any, output: Any) -> Any:
        if self.padding is None or name not in self.way.gathers_for_attention:
            return None
        own = self.context.own(padded(output[0] if isinstance(output, tuple) else output, 1, self.padding), 1)
        return (own, *output[1:]) if isinstance(output, tuple) else own

    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = next(iter(tensors_in((args, kwargs))), None)
        if not self.is_on or self.count == 1 or hidden is None or hidden.ndim != 3:
            self._entered.append(())
            return None
        padding = -hidden.shape[1] % self.count

        def own(place: Place, tensor: Tensor) -> Tensor:
            if is_intact(tensor) and tensor.tokens is None:  # type: ignore[attr-defined]
                return tensor.pieces.own  # type: ignore[attr-defined]
            if tensor is hidden:  # a copy, or the view would keep the whole alive
                return self.inner.own(self.context.own(padded(gathered(tensor), 1, padding), 1), 1).clone()
            if (dim := self.way.by_position.get(place)) is None:
                return gathered(tensor)
            return self.context.own(padded(tensor, dim, padding), dim)

        given = {
            key: with_tensors(value, [own((key, n), tensor) for n, tensor in enumerate(tensors_in(value))])
            for key, value in (*enumerate(args), *kwargs.items())
        }
        self._begin(tensors_in(given)[0], padding)
        return tuple(given.pop(index) for index in range(len(args))), given

    def _enter_by_position(self, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if len(args) != 1 or not is_intact(args[0]) or args[0].tokens is not None:
            self._entered.append(())
            return None
        self._begin(args[0].pieces.own, args[0].pieces.padding)
        return (args[0].pieces.own,)

    def _begin(self, own: Tensor, padding: int) -> None:
        seed = None if lacks_values(own) else dropout_seeds.next_seed()
        self._entered.append((own.shape[:2], padding, self.padding, seed))
        self.padding = padding
        if seed is not None:
            dropout_seeds.reseed(seed + 1 + self.context.rank * self.inner.size + self.inner.rank, own.device)

    def _leave(self, _: nn.Module, __: Any, output: Any) -> Any:
        if not (entry := self._entered.pop()):
            return None
        shape, padding, self.padding, seed = entry
        if seed is not None:
            dropout_seeds.reseed(seed, tensors_in(output)[0].device)

        def spread(own: Tensor) -> Tensor:
            if own.ndim != 3 or own.shape[:2] != shape:
                return own
            self._last = Pieces(own, padding, self.inner, self.context)
            # In torch's reentrant checkpoint, the gradient would never come through a stand-in.
            return self._last.whole() if self._trains and not torch.is_grad_enabled() else self._last.stand_in()

        return map_tensors(spread, output)

    def _resume(self, padding: int | None, _: Tensor) -> None:
        self.padding, self._shared_seed = padding, None

    def _with_whole_records(self, output: Any) -> Any:
        """transformers records these from inside the blocks."""
        assert self._last is not None
        last, (batch, own, _) = self._last, self._last.own.shape
        if output.get("hidden_states"):

            def spread(each: Tensor) -> Tensor:
                return replace(last, own=each).stand_in() if type(each) is Tensor and each.shape[1] == own else each

            output["hidden_states"] = map_tensors(spread, output["hidden_states"])
        if (routers := output.get("router_logits")) and len(routers[0]) != batch * last.shape[1]:
            joined = torch.cat(routers, -1).view(batch, len(routers[0]) // batch, -1)
            whole = replace(last, own=joined, tensor=last.tensor if joined.shape[1] == own else Ranks()).whole()
            output["router_logits"] = whole.flatten(0, 1).split([each.shape[-1] for each in routers], -1)
        return output


def _with_hidden(change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Changes the first tensor, wherever it is passed."""
    hidden = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    new = change(hidden)
    return tuple(new if a is hidden else a for a in args), {k: new if v is hidden else v for k, v in kwargs.items()}
