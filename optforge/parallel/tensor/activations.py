"""The collectives that tensor parallelism puts around its column-wise and row-wise layers.

styles.py decides where each of these runs. What it sends is decided here, at each call, since the same model runs with
sequence parallelism in a training step and without it in `generate`. For a batch B, S positions, a width H and T
tensor ranks:

                                     with sequence parallelism              without
    before attention or an MLP       all-gather      (B, S/T, H) -> S       nothing
    after a row-wise layer           reduce-scatter  (B, S, H) -> S/T       all-reduce
    after a sharded embedding        reduce-scatter  (B, S, H) -> S/T       all-reduce

Under context parallelism, S is the context rank's chunk of the sequence.

The sequence is padded so that the ranks divide it. Attention must not see that padding, so it is trimmed after the
all-gather and appended again before the reduce-scatter. Under context parallelism it lies on the last context rank
only, so it stays in place here, and Ulysses attention trims it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.parallel.sequence.hidden_states import Arguments, map_hidden_input, map_hidden_output
from optforge.parallel.sequence.split import SequenceSplit
from optforge.runtime.collectives import padded, trimmed
from optforge.runtime.scattered import SequenceShard
from optforge.runtime.trees import map_tensors, tensors_in


class TensorParallelActivations:
    """Redistributes activations over the tensor ranks. It has no state, and asks `split` how they are sharded now.

    These methods run inside compiled blocks, so they have to stay traceable by torch.compile.
    """

    def __init__(self, split: SequenceSplit) -> None:
        self.split = split
        self.ranks = split.tensor

    def gather_input(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """A forward pre-hook that all-gathers the sequence for a sublayer, such as attention or an MLP."""
        if not self._is_sequence_parallel():
            return None
        return map_hidden_input(self._gather_sequence, args, kwargs)

    def gather_routed_tokens(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """A forward pre-hook for experts that are given a flat list of tokens, each with its routing.

        It joins the ranks' lists. The experts treat each token by itself, so neither the order nor the padding matters.
        """
        if not self._is_sequence_parallel():
            return None
        return map_tensors(lambda local: self.ranks.all_gather(local, 0), (args, kwargs))

    def reduce_mixture(
        self, has_dropout: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        """A forward hook that sums the partial outputs of a mixture of experts over the ranks."""
        hidden = tensors_in((args, kwargs))[0]

        def reduce(partial: Tensor) -> Tensor:
            if hidden.ndim == 2 and self._is_sequence_parallel():  # This undoes `gather_routed_tokens`.
                return self.ranks.reduce_scatter(partial, 0)
            if partial.ndim < hidden.ndim:  # Llama 4's mixture takes sequences, and returns a flat list of tokens.
                return self.reduce_output(partial.view_as(hidden), True, has_dropout).flatten(0, 1)
            return self.reduce_output(partial, True, has_dropout)

        return map_hidden_output(reduce, output)

    def diverge_dropout(self, output: Tensor) -> Tensor:
        """Gives this rank its own dropout seed after a column-wise layer. Returns that layer's `output` as it is."""
        if self.split.is_on and not self._is_sequence_parallel():
            self.split.tensor_seeds.diverge(output)
        return output

    def reduce_output(self, partial: Tensor, in_block: bool, has_dropout: bool) -> Tensor:
        """Sums the partial outputs of a row-wise layer over the ranks.

        Args:
            partial: This rank's term of the sum.
            in_block: Whether the layer is inside a block. Only there is the sequence sharded.
            has_dropout: Whether `diverge_dropout` may have given the ranks different seeds.
        """
        if in_block and self._is_sequence_parallel():
            return self.ranks.reduce_scatter(padded(partial, 1, self._padding_to_trim()), 1)
        if has_dropout:
            self.split.tensor_seeds.converge(partial)
        return self.ranks.all_reduce(partial)

    def reduce_embeddings(self, partial: Tensor) -> Tensor:
        """Sums the embeddings that the ranks have looked up, each in its own part of the vocabulary.

        The result has the full shape, since the model's code before the first block expects that. Under sequence
        parallelism only this rank's positions are summed, which sends half as much as an all-reduce.
        """
        split = self.split
        feeds_sharded_blocks = split.is_on and split.padding is None and split.layout.sequence_parallel
        if not feeds_sharded_blocks or partial.ndim != 3:
            return self.ranks.all_reduce(partial)

        length = partial.shape[1]
        padding = split.padding_for(length)
        context_chunk = split.context.local_chunk(padded(partial, 1, padding), 1)
        local = self.ranks.reduce_scatter(context_chunk, 1)
        if not split.in_decoder:
            return SequenceShard(local, padding, self.ranks, split.context).stand_in()

        # A known decoder scales the embeddings or adds positions to them, which would gather a stand-in. It mixes no
        # positions before the first block, as the parity check shows, so zeros can stand for the other ranks' ones.
        local_length = local.shape[1]
        before = split.shard_index * local_length
        after = (split.shard_count - 1) * local_length - before
        return F.pad(local, (0, 0, before, after))[:, :length]

    def _is_sequence_parallel(self) -> bool:
        """Returns whether the running block's input is sharded over the tensor ranks."""
        return self.split.padding is not None and self.split.layout.sequence_parallel

    def _padding_to_trim(self) -> int:
        if self.split.context.size > 1:
            return 0
        return self.split.padding or 0

    def _gather_sequence(self, local: Tensor) -> Tensor:
        device_type = local.device.type
        if torch.is_autocast_enabled(device_type):
            # The linear layers would cast it anyway, and casting first halves the bytes that are sent.
            local = local.to(torch.get_autocast_dtype(device_type))
        full = self.ranks.all_gather(local, 1)
        if self.split.context.size > 1:
            return full
        return trimmed(full, 1, self._padding_to_trim()).contiguous()
