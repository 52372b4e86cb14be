"""Chooses how to shard a model's sequence, by a parity check. Refuses a model for which no layout is right.

A copy of the model (tracing/parity.py) runs 2 rows of 23 tokens, first as it is, and then sharded over the real ranks,
which talk over gloo. The first of these layouts that gives the same outputs on every rank is used:

1. Sequence parallelism: the tensor ranks shard the sequence too. This fails if, say, a block has a convolution.
2. Only the context ranks shard the sequence. A hybrid model's mixers get all of it.
3. As 2, but the attention modules get the full sequence (parallel/context/full_sequence.py).

The same comparison catches a wrong tensor plan, such as a column-wise layer with no row-wise one after it.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.context.full_sequence import attach_full_sequence_hooks, mixers_in
from optforge.parallel.context.ulysses import UlyssesAttention
from optforge.parallel.model_parallel.observers import PlainPassObserver, PositionCounting
from optforge.parallel.sequence.decoder import wrap_decoder
from optforge.parallel.sequence.hidden_states import Arguments
from optforge.parallel.sequence.split import SequenceLayout, SequenceSplit
from optforge.parallel.tensor.styles import TensorSharder
from optforge.runtime.collectives import Ranks
from optforge.runtime.scattered import gathered
from optforge.runtime.trees import map_tensors, tensors_in
from optforge.runtime.world import World
from optforge.techniques.blocks import find_blocks
from optforge.techniques.experts import group_all_experts
from optforge.techniques.experts.adapters import adapter_wrappers
from optforge.techniques.huggingface import drop_generation_cache, pretrained_parts
from optforge.techniques.patches import Patches
from optforge.techniques.unpad.decoder import decoder_of
from optforge.tracing.parity import Mismatch, ModelCopy, compare, float_outputs

_ROWS = 2
_LENGTH = 23  # No other dimension is likely to have this size, and it is prime, so the padding gets tested too.
_SHORT_LENGTH = 7  # for a model whose context is shorter
_FIX = "Use tensor_parallel=1 and context_parallel=1."
_NO_ATTENTION = Mismatch("no block of it calls scaled_dot_product_attention or transformers' attention interface")


class _PlainPass(NamedTuple):
    """The copy's forward pass before it is sharded."""

    call: Callable[[], Any]  # runs the copy again on the same inputs
    outputs: list[Tensor]
    observed: PlainPassObserver


class ModelParallelParityCheck:
    """Tries tensor and context parallelism on a copy of a model. The copy is sharded for good, so this is used once.

    Args:
        model: The model, before anything has changed it.
        blocks: Its repeated blocks.
        styles: The tensor plan, from `styles_by_name`. It is empty without tensor parallelism.
        tensor: The tensor ranks, with a process group that takes CPU tensors.
        context: The context ranks, likewise.
    """

    def __init__(
        self, model: nn.Module, blocks: list[nn.Module], styles: dict[str, str], tensor: Ranks, context: Ranks
    ) -> None:
        self.why_not_sequence_parallel: str | None = None  # It is known once a layout has been chosen.
        self._model_name = type((pretrained_parts(model) or [model])[0]).__name__
        self._styles = styles

        self._copy = ModelCopy(model, _FIX)
        names = {module: name for name, module in model.named_modules()}
        self._blocks = [self._copy.model.get_submodule(names[block]) for block in blocks]
        self._decoder = decoder_of(self._copy.model)
        self._split = SequenceSplit(self._blocks, tensor, context)
        self._ulysses = UlyssesAttention(self._split)

    def find_layout(self, ranks: World, arguments: Arguments | None = None) -> SequenceLayout:
        """Returns the first layout that gives the model's own outputs, or raises a `RecipeError` if none does.

        Args:
            ranks: The model-parallel ranks. All of them have to call this.
            arguments: Those of a real call of the model. They are needed only if it has no known decoder.
        """
        model = self._copy.model
        patches = Patches()  # They are never undone, since the copy is thrown away.
        drop_generation_cache(model, patches)
        if adapter_wrappers(model):  # PEFT would build a full delta of the experts, of many GiB.
            group_all_experts(model, patches)
        for part in pretrained_parts(model):
            if part.config._attn_implementation not in ("eager", "sdpa"):  # The others need a GPU.
                part.config._attn_implementation = "eager"

        attention_patch = self._ulysses.patched() if self._split.context.size > 1 else nullcontext()
        with self._copy.with_random_weights(find_blocks(model)), attention_patch:
            plain = self._run_plain(arguments)
            self._shard_copy(patches)

            last_mismatch = _NO_ATTENTION
            for layout in self._candidates(plain.observed):
                self._split.layout = layout
                mismatches = [mismatch for mismatch in ranks.gather(self._run_sharded(plain)) if mismatch is not None]
                if not mismatches:
                    return layout
                last_mismatch = mismatches[0]
                if layout.sequence_parallel:
                    self.why_not_sequence_parallel = last_mismatch.reason
        raise self._refusal(last_mismatch)

    def likely_layout(self, arguments: Arguments | None = None) -> SequenceLayout:
        """Returns the layout that `find_layout` is likely to find, for an estimate, which has no other ranks."""
        observed = PlainPassObserver()
        if self._split.context.size > 1:
            with Patches() as patches, self._ulysses.patched(), torch.no_grad():
                drop_generation_cache(self._copy.model, patches)
                observed = self._run_plain(arguments).observed
            in_mixers = {module for mixer in mixers_in(self._blocks) for module in mixer.modules()}
            if any(isinstance(module, nn.Conv1d) for module in set(self._modules_in_blocks()) - in_mixers):
                raise self._refusal(Mismatch("its blocks have convolutions"))

        candidates = self._candidates(observed)
        if mixers_in(self._blocks):  # A convolution needs the positions next to a rank's own.
            candidates = [layout for layout in candidates if not layout.sequence_parallel]
        if not candidates:
            raise self._refusal(_NO_ATTENTION)
        return candidates[0]

    def _candidates(self, observed: PlainPassObserver) -> list[SequenceLayout]:
        """Returns the layouts that may be right, the most economical first."""
        is_tensor_parallel = self._split.tensor.size > 1
        is_context_parallel = self._split.context.size > 1

        # The copy runs in eval mode, in which a comparison cannot show that BatchNorm mixes the positions.
        has_batch_norm = any(hasattr(module, "running_mean") for module in self._modules_in_blocks())
        if has_batch_norm:
            self.why_not_sequence_parallel = "its blocks keep statistics over the positions"
        if is_context_parallel and (has_batch_norm or not observed.attention_calls):
            return []

        position_dims = observed.position_dims if is_context_parallel else {}
        gathers_for_mixers = is_context_parallel and bool(mixers_in(self._blocks))
        if gathers_for_mixers:
            self.why_not_sequence_parallel = "its blocks mix the positions outside of attention"

        candidates = []
        if is_tensor_parallel and self._blocks and not has_batch_norm and not gathers_for_mixers:
            candidates.append(SequenceLayout(sequence_parallel=True, position_dims=position_dims))
        candidates.append(SequenceLayout(position_dims=position_dims, gathers_for_mixers=gathers_for_mixers))
        if is_context_parallel and observed.attention_modules:
            attention = frozenset(observed.attention_modules)
            candidates.append(SequenceLayout(full_sequence_modules=attention, gathers_for_mixers=gathers_for_mixers))
        return candidates

    def _run_plain(self, arguments: Arguments | None) -> _PlainPass:
        """Runs the unsharded copy on the first inputs that it accepts."""
        calls: list[Callable[[], Any]] = []
        if self._decoder is not None:
            for length in (_LENGTH, _SHORT_LENGTH):
                tokens = torch.randint(3, 16, (_ROWS, length))  # The lowest ids are often special tokens.
                calls.append(functools.partial(self._decoder.call, input_ids=tokens))
        else:
            for sample in _samples_of(arguments):
                calls.append(functools.partial(self._call_model, sample))

        for call in calls:
            observed = PlainPassObserver()
            try:
                with observed.watching(self._blocks, self._ulysses):
                    return _PlainPass(call, float_outputs(call()), observed)
            except Exception as error:  # The model's own code may raise anything.
                failure = Mismatch.from_error(error)
        raise RecipeError(
            f"A copy of {self._model_name} has to run on the CPU, to show that its samples can be shared ({failure}). "
            f"{_FIX}"
        )

    def _call_model(self, arguments: Arguments) -> Any:
        # The model may draw random numbers even in eval mode, and may change its inputs in place.
        torch.default_generator.manual_seed(0)
        args, kwargs = map_tensors(torch.clone, arguments)
        return self._copy.model(*args, **kwargs)

    def _shard_copy(self, patches: Patches) -> None:
        """Does to the copy what `ModelParallel` and the placement of the weights do to the real model."""
        model = self._copy.model
        sharder = TensorSharder(model, self._split, patches)
        sharder.apply(self._styles, mesh=None)
        for weight, spec in sharder.shard_specs.items():
            weight.data = spec.take(weight.data)
        self._split.attach(model, patches)
        attach_full_sequence_hooks(self._split, patches)
        if self._decoder is not None:
            wrap_decoder(self._decoder, self._split, patches)

    def _run_sharded(self, plain: _PlainPass) -> Mismatch | None:
        """Runs the sharded copy under the current layout, and compares this rank's outputs with the plain ones."""
        position_counting = PositionCounting(self._split, plain.observed.length, _ROWS)
        try:
            with self._split.running(), position_counting:
                outputs = float_outputs(gathered(plain.call()))
        except RecipeError:
            raise  # It names its own fix, and another layout would meet it too.
        except Exception as error:  # The model's own code may raise anything.
            return Mismatch.from_error(error)
        if position_counting.was_found:
            return Mismatch("it numbers the positions inside its blocks")
        return compare(plain.outputs, outputs)

    def _modules_in_blocks(self) -> list[nn.Module]:
        return [module for block in self._blocks for module in block.modules()]

    def _refusal(self, mismatch: Mismatch) -> RecipeError:
        name = self._model_name
        context_size = self._split.context.size
        advice = "Pair each colwise layer with a rowwise one, and have the code between them take its sizes from them"
        if context_size == 1:
            return RecipeError(
                f"{name} was tried with its tensor plan, and {mismatch}. {advice}, or use tensor_parallel=1."
            )
        message = (
            f"{name} was tried with context_parallel={context_size}, and {mismatch}. A model that mixes "
            "positions outside of attention can share a sequence only if it has attention too, and does the other "
            "mixing in a sublayer with a convolution. Use context_parallel=1."
        )
        if self._split.tensor.size > 1:
            message += f" If tensor_plan is the cause: {advice}."
        return RecipeError(message)


def _samples_of(arguments: Arguments | None) -> list[Arguments]:
    """Returns three versions of a real call's arguments, on the CPU and in fp32, the cheapest first.

    They are its first rows with a short sequence, its first rows, and all of it. A model of the user's may reject the
    first two, since the batch and the sequence are only guessed from the first tensor that has two dimensions.
    """

    def on_cpu(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)

    full = map_tensors(on_cpu, arguments)
    shapes = [tensor.shape for tensor in tensors_in(full) if tensor.ndim > 1]
    batch, length = shapes[0][:2] if shapes else (0, 0)

    def first_rows(tensor: Tensor) -> Tensor:
        return tensor[:_ROWS] if tensor.shape[:1] == (batch,) else tensor

    def first_positions(tensor: Tensor) -> Tensor:
        index = []
        for dim, size in enumerate(tensor.shape):
            # A later dimension of this size is a sequence only in a mask. Elsewhere it is a width, by chance.
            is_sequence = size == length and (dim < 2 or tensor.shape[-2] == length)
            index.append(slice(_LENGTH) if is_sequence else slice(None))
        return tensor[tuple(index)].contiguous()

    few_rows = map_tensors(first_rows, full)
    return [map_tensors(first_positions, few_rows), few_rows, full]
