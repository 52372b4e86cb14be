"""Finds a way to share a model's samples that gives the model's own outputs, or refuses the model.

A copy with random fp32 weights runs a few positions whole, and then cut over the real ranks. So the answer hangs
neither on rounding nor on a weight that happens to be zero before training.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError, first_line
from optforge.parallel.context.ulysses import UlyssesAttention
from optforge.parallel.model_parallel.sequence_parallel import Place, SequenceLayout, SequenceSplit
from optforge.parallel.tensor.styles import TensorSharder
from optforge.runtime.collectives import Ranks
from optforge.runtime.scattered import gathered
from optforge.runtime.trees import map_tensors, tensors_in
from optforge.runtime.world import World
from optforge.techniques.huggingface import drop_generation_cache, pretrained_parts
from optforge.techniques.patches import Patches, forward_of
from optforge.techniques.unpad.parity import decoder_of, runnable
from optforge.tracing.weightless import weightless_copy

_ROWS, _POSITIONS = 2, 23  # a length that no other dimension is likely to have, and that no count of ranks divides
_FEWER = 7  # for a model with a shorter context
_AGREEMENT = 1e-3
_FIX = "Use tensor_parallel=1 and context_parallel=1."
_NO_ATTENTION = "no block of it calls scaled_dot_product_attention or transformers' attention interface"
_DIFFERS = "its outputs differ"


@dataclass
class _Seen:
    """In the whole model's pass."""

    by_position: dict[Place, int] = field(default_factory=dict)
    attention: set[str] = field(default_factory=set)
    calls: int = 0
    positions: int = 0


class ModelParallelParityCheck:
    """Make it before the model is changed."""

    def __init__(
        self, model: nn.Module, blocks: list[nn.Module], styles: dict[str, str], tensor: Ranks, context: Ranks
    ) -> None:
        names = {module: name for name, module in model.named_modules()}
        self.model, self.styles = weightless_copy(model, _FIX), styles
        self.blocks = [self.model.get_submodule(names[block]) for block in blocks]
        self.decoder, self.split = decoder_of(self.model), SequenceSplit(self.blocks, tensor, context)
        self.trade = UlyssesAttention(self.split)
        self.name = type((pretrained_parts(model) or [model])[0]).__name__
        self.whole_between_layers: str | None = None  # why, if tensor ranks cannot share the sequence

    def way(self, model_parallel_size: World, arguments: Any = None) -> SequenceLayout:
        """All of `model_parallel_size` call it. A model that has no known decoder needs the `arguments` of a call."""
        split, trade, patches = self.split, self.trade, Patches()
        drop_generation_cache(self.model, patches)
        for part in pretrained_parts(self.model):
            if part.config._attn_implementation not in ("eager", "sdpa"):  # the others need a GPU
                part.config._attn_implementation = "eager"
        with runnable(self.model), trade.in_place() if split.context.size > 1 else nullcontext():
            call, expected, seen = self._whole_pass(arguments, trade)
            sharder = TensorSharder(self.model, split, patches)
            sharder.apply(self.styles, None)
            for weight, cut in sharder.cuts.items():
                weight.data = cut.take(weight.data)
            split.attach(self.model, patches)
            if self.decoder:
                patches.set_forward(
                    self.decoder.module, split.around_decoder(forward_of(*self.decoder)), self.decoder[1]
                )
            cause = _NO_ATTENTION
            for way in self._ways(split, seen):
                split.way = way
                cause = next(filter(None, model_parallel_size.gather(self._objection(call, expected, split, seen))), "")
                if not cause:
                    return split.way
                self.whole_between_layers = cause if split.way.over_tensor else self.whole_between_layers
        raise RecipeError(self._refusal(split, cause))

    def likely_way(self, arguments: Any = None) -> SequenceLayout:
        """For an estimate, which has no values to compare: the first that `way` would try."""
        seen = _Seen()
        if self.split.context.size > 1:
            with Patches() as patches, self.trade.in_place(), torch.no_grad():
                drop_generation_cache(self.model, patches)
                seen = self._whole_pass(arguments, self.trade)[2]
            if any(isinstance(module, nn.Conv1d) for block in self.blocks for module in block.modules()):
                raise RecipeError(self._refusal(self.split, "its blocks have convolutions"))
        for way in self._ways(self.split, seen):
            return way
        raise RecipeError(self._refusal(self.split, _NO_ATTENTION))

    def _ways(self, split: SequenceSplit, seen: _Seen) -> Iterator[SequenceLayout]:
        in_blocks = [module for block in self.blocks for module in block.modules()]
        if has_statistics := any(hasattr(module, "running_mean") for module in in_blocks):
            self.whole_between_layers = "its blocks keep statistics over the positions"
        if split.context.size > 1 and (has_statistics or not seen.calls):
            return
        by_position = seen.by_position if split.context.size > 1 else {}
        if split.tensor.size > 1 and self.blocks and not has_statistics:
            yield SequenceLayout(True, by_position)
        yield SequenceLayout(False, by_position)
        if split.context.size > 1 and seen.attention:
            yield SequenceLayout(False, {}, frozenset(seen.attention))

    def _whole_pass(self, arguments: Any, trade: UlyssesAttention) -> tuple[Callable[[], Any], list[Tensor], _Seen]:
        if self.decoder:
            calls = [functools.partial(self._decode, torch.randint(3, 16, (_ROWS, n))) for n in (_POSITIONS, _FEWER)]
        else:
            calls = [functools.partial(self._call, each) for each in _smaller_first(arguments)]
        for call in calls:
            seen = _Seen()
            try:
                with self._watching(seen, trade):
                    return call, _floats(call()), seen
            except Exception as error:  # whatever the model's own code raises
                cause = f"{type(error).__name__}: {first_line(error)[:160]}"
        raise RecipeError(
            f"A copy of {self.name} has to run on the CPU, to show that its samples can be shared ({cause}). {_FIX}"
        )

    def _decode(self, tokens: Tensor) -> Any:
        return getattr(*self.decoder or ())(input_ids=tokens)

    def _call(self, arguments: Any) -> Any:
        torch.default_generator.manual_seed(0)
        args, kwargs = map_tensors(torch.clone, arguments)
        return self.model(*args, **kwargs)

    def _watching(self, seen: _Seen, trade: UlyssesAttention) -> Patches:
        hooks, started = Patches(), [0]
        hooks.set_attribute(trade, "on_call", lambda: setattr(seen, "calls", seen.calls + 1))

        def note_child(name: str, *_: Any) -> None:
            if seen.calls > started[0]:
                seen.attention.add(name)

        for block in self.blocks:
            hooks.enter_context(block.register_forward_pre_hook(functools.partial(_note, seen), with_kwargs=True))
            for name, child in block.named_children():
                hooks.enter_context(child.register_forward_pre_hook(lambda *_: started.__setitem__(0, seen.calls)))
                hooks.enter_context(child.register_forward_hook(functools.partial(note_child, name)))
        return hooks

    def _objection(
        self, call: Callable[[], Any], expected: list[Tensor], split: SequenceSplit, seen: _Seen
    ) -> str | None:
        counter = _CountsPositions(split, seen.positions)
        try:
            with split.running(), counter:
                found = _floats(gathered(call()))
        except RecipeError:
            raise
        except Exception as error:  # whatever the model's own code raises
            return f"{type(error).__name__}: {first_line(error)[:160]}"
        if counter.found:
            return "it numbers the positions inside its blocks"
        pairs = list(zip(expected, found, strict=False))
        if len(expected) != len(found) or any(old.shape != new.shape for old, new in pairs):
            return _DIFFERS
        near = ((old - new).abs().max() <= _AGREEMENT * old.abs().max() for old, new in pairs)
        return None if all(near) else _DIFFERS

    def _refusal(self, split: SequenceSplit, cause: str) -> str:
        plan = "Pair each colwise layer with a rowwise one, and have the code between them take its sizes from them"
        if split.context.size == 1:
            return f"{self.name} was tried with its tensor plan, and {cause}. {plan}, or use tensor_parallel=1."
        return (
            f"{self.name} was tried with context_parallel={split.context.size}, and {cause}. A model that mixes "
            "positions outside of attention, as by a convolution or a state space, cannot share a sequence. "
            f"Use context_parallel=1.{f' If tensor_plan is the cause: {plan}.' if split.tensor.size > 1 else ''}"
        )


class _CountsPositions(TorchFunctionMode):
    """What a model makes of its own count may show only in a long sequence, as Llama 4's temperature does."""

    def __init__(self, split: SequenceSplit, positions: int) -> None:
        super().__init__()
        self.split, self.positions, self.found = split, positions, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, split = func(*args, **(kwargs or {})), self.split
        if (
            func is torch.arange
            and split.padding is not None
            and split.context.size > 1
            and not split.way.gathers_for_attention
        ):
            self.found |= len(result) * split.context.size == self.positions + split.padding and len(result) > _ROWS
        return result


def _note(seen: _Seen, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Which arguments of a block have an entry for each position. Those that only attention reads stay whole."""
    hidden = next(iter(tensors_in((args, kwargs))), None)
    if hidden is None or hidden.ndim != 3:
        return
    seen.positions = hidden.shape[1]
    for key, value in (*enumerate(args), *kwargs.items()):
        if "mask" in str(key) or (key == "position_ids" and "position_embeddings" in kwargs):
            continue
        for number, tensor in enumerate(tensors_in(value)):
            dims = [dim for dim, size in enumerate(tensor.shape) if size == seen.positions]
            if len(dims) == 1 and tensor is not hidden and tensor.dtype != torch.bool:
                seen.by_position[key, number] = dims[0]


def _smaller_first(arguments: Any) -> list[Any]:
    """The first rows, cut short; then at their length; then all."""
    whole = map_tensors(lambda t: t.detach().to("cpu", torch.float32 if t.is_floating_point() else None), arguments)
    batch, length = (*next((t.shape for t in tensors_in(whole) if t.ndim > 1), ()), 0, 0)[:2]

    def short(tensor: Tensor) -> Tensor:
        is_sequence = [
            size == length and (dim < 2 or tensor.shape[-2] == length) for dim, size in enumerate(tensor.shape)
        ]
        return tensor[tuple(slice(_POSITIONS if cut else None) for cut in is_sequence)].contiguous()

    rows = map_tensors(lambda tensor: tensor[:_ROWS] if tensor.shape[:1] == (batch,) else tensor, whole)
    return [map_tensors(short, rows), rows, whole]


def _floats(output: Any) -> list[Tensor]:
    return [t.nan_to_num(0, 0, 0) for t in tensors_in(output) if t.is_floating_point() and t.numel()]
