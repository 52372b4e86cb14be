"""`Scattered`, a stand-in for hidden states that are sharded along the sequence. It gathers them only if they are read.

Under sequence or context parallelism a block returns only this rank's positions. The model's own code around the blocks
knows nothing of that, and expects the full sequence. So it gets a tensor subclass that has the full shape and no
values. With a batch of 2, 13 positions, a width of 32 and two ranks:

    the block's real output    (2, 7, 32)    on each rank; the 13 positions were padded to 14
    its stand-in               (2, 13, 32)   takes no memory

What happens next depends on what the model does with the stand-in:

- It passes it to the next block, or to a norm. Their hooks unwrap the local shard, and nothing is sent.
- It reads the shape, the dtype or the like. The stand-in answers by itself.
- It reshapes or slices it, and keeps the last dimension intact, as in `hidden[:, :-1].reshape(-1, 32)`. The result is
  another stand-in, which records the token that each of its rows stands for. From that, the vocabulary loss can send
  each label to the rank that holds its row (`with_labels`).
- It does anything else. The full tensor is all-gathered, once, and the operation runs on that.

A "row" is the hidden vector of one token. The gather is a collective, so all ranks must read a stand-in or none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private
from optforge.runtime.collectives import Ranks, padded, trimmed
from optforge.runtime.trees import map_tensors

_METADATA_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "layout", "nbytes")
_METADATA_METHODS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}

# These are the functions as `__torch_function__` receives them. Those in METADATA read no values.
METADATA = {getattr(Tensor, name).__get__ for name in _METADATA_PROPERTIES} | _METADATA_METHODS
RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten}

TensorFunction = Callable[[Tensor], Tensor]


@dataclass
class SequenceShard:
    """This rank's positions of some hidden states, and what it takes to put the full sequence together again.

    The sequence is padded at its end, split over the context ranks, and each of those chunks over the tensor ranks.
    """

    local: Tensor  # (batch, local positions, width)
    padding: int  # the positions that were appended to the full sequence
    tensor: Ranks
    context: Ranks
    was_gathered: bool = False

    @property
    def full_shape(self) -> tuple[int, int, int]:
        """The shape of the hidden states on one rank alone: (batch, positions, width)."""
        batch, local_length, width = self.local.shape
        length = local_length * self.tensor.size * self.context.size - self.padding
        return batch, length, width

    def gather(self) -> Tensor:
        """All-gathers the full sequence, without its padding."""
        self.was_gathered = True
        context_chunk = self.tensor.all_gather(self.local, 1)
        full = self.context.all_gather(context_chunk, 1)
        return trimmed(full, 1, self.padding).contiguous()

    def stand_in(self) -> "Scattered":
        """Returns a tensor of the full shape, which calls `gather` when its values are first read."""
        return _make_stand_in(self, self.full_shape, None, self.gather)


class Scattered(Tensor):
    """The stand-in. `SequenceShard.stand_in` makes one, and `gathered` replaces it by its values."""

    shard: SequenceShard  # It is shared by all stand-ins that derive from the same hidden states.
    blank: Tensor  # a plain tensor of the same shape, which answers questions about metadata
    # For each row, the index of its token in the flattened batch. It is None while the rows are as a block left them.
    token_indices: Tensor | None
    derive: Callable[[], Tensor]  # computes the real tensor
    value: Tensor | None  # the real tensor, once it has been computed

    def computed(self) -> Tensor:
        """Returns the real tensor. The first call gathers it."""
        if self.value is None:
            # The first read may be under no_grad, and a later one may still need the gradient.
            with torch.set_grad_enabled(self.shard.local.requires_grad):
                self.value = self.derive()
        return self.value

    def rearranged(self, move_rows: TensorFunction) -> Tensor:
        """Returns `move_rows(self)` without gathering. The function may only select, repeat and reorder rows."""
        if self.shard.was_gathered:
            return move_rows(self.computed())
        indices_as_rows = self._token_indices()[..., None]
        return self._derived(move_rows(indices_as_rows)[..., 0], move_rows)

    def with_labels(self, labels: Tensor, ignored: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns this context rank's rows as (tokens, width), and the label of each as (tokens,).

        The rows are gathered over the tensor ranks only, since each of those scores all of them against its own part
        of the vocabulary.

        Args:
            labels: One label for each row of this stand-in, flattened. No token may have two labels.
            ignored: The label of a row that does not count. Padding and tokens without a row get it too.
            dtype: The dtype in which the rows are sent and returned.
        """
        shard = self.shard
        batch, length, _ = shard.full_shape
        token_count = batch * length

        # Ignored labels are written to a spare slot at the end, so that they cannot overwrite a token's real label.
        slots = torch.where(labels != ignored, self._token_indices().flatten(), token_count)
        by_slot = labels.new_full((token_count + 1,), ignored).scatter_(0, slots, labels)
        by_token = by_slot[:-1].view(batch, length)
        local_labels = shard.context.local_chunk(padded(by_token, 1, shard.padding, ignored), 1)

        rows = shard.tensor.all_gather(shard.local.to(dtype), 1)
        return rows.flatten(0, 1), local_labels.flatten()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A gathered tensor may have been changed in place, so from then on every operation has to run on it.
        if args and is_intact(args[0]):
            stand_in, *other_args = args
            if func in METADATA or func == private.READS_VERSION:
                return func(stand_in.blank, *other_args, **kwargs)
            derived = stand_in._without_gathering(func, other_args, kwargs)
            if derived is not None:
                return derived
        args, kwargs = gathered((args, kwargs))
        return func(*args, **kwargs)

    def _without_gathering(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Scattered | None":
        """Returns a stand-in for `func(self, *args, **kwargs)`, or None if that takes the values."""
        if not torch.is_grad_enabled() and self.requires_grad:
            return None  # The result has to be detached, and a stand-in would compute it with its graph.

        def operation(tensor: Tensor) -> Tensor:
            return func(tensor, *args, **kwargs)

        if func in RESHAPES:
            return self._reshaped(operation)
        if func is Tensor.__getitem__:
            return self._sliced(operation, args[0])
        return None

    def _reshaped(self, reshape: TensorFunction) -> "Scattered | None":
        result = reshape(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        keeps_rows = result.shape[-1] == self.shape[-1] and result.dtype == self.dtype
        if not keeps_rows:
            return None
        return self._derived(self._token_indices().reshape(result.shape[:-1]), reshape)

    def _sliced(self, take_slice: TensorFunction, index: Any) -> "Scattered | None":
        items = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(item, slice | int) or item is ... for item in items):
            return None
        # The indices are expanded along the width, so that dimension can be recognised by its stride of zero.
        indices = self._token_indices()[..., None].expand(self.shape)[items]
        keeps_rows = indices.shape[-1:] == self.shape[-1:] and indices.stride(-1) == 0
        if not keeps_rows:
            return None
        return self._derived(indices[..., 0], take_slice)

    def _derived(self, token_indices: Tensor, operation: TensorFunction) -> "Scattered":
        """Returns the stand-in for `operation(self)`, whose rows are those of the tokens `token_indices`."""
        shape = (*token_indices.shape, self.shape[-1])
        return _make_stand_in(self.shard, shape, token_indices, lambda: operation(self.computed()))

    def _token_indices(self) -> Tensor:
        if self.token_indices is not None:
            return self.token_indices
        batch, length, _ = self.shard.full_shape
        return torch.arange(batch * length, device=self.device).view(batch, length)


def gathered(tree: Any) -> Any:
    """Returns `tree` with the real tensor in the place of each stand-in."""
    return map_tensors(lambda tensor: tensor.computed() if isinstance(tensor, Scattered) else tensor, tree)


def is_intact(value: object) -> bool:
    """Returns whether `value` is a stand-in whose hidden states have not been gathered."""
    return isinstance(value, Scattered) and not value.shard.was_gathered


def untouched_shard(value: object) -> SequenceShard | None:
    """Returns the shard behind `value`, if that is a stand-in that has been neither read nor rearranged."""
    if isinstance(value, Scattered) and is_intact(value) and value.token_indices is None:
        return value.shard
    return None


def _make_stand_in(
    shard: SequenceShard, shape: Sequence[int], token_indices: Tensor | None, derive: Callable[[], Tensor]
) -> Scattered:
    blank = _Blank.apply(shard.local, shape)
    stand_in = blank.as_subclass(Scattered)
    stand_in.shard = shard
    stand_in.blank = blank
    stand_in.token_indices = token_indices
    stand_in.derive = derive
    stand_in.value = None
    return stand_in


class _Blank(torch.autograd.Function):
    """Makes the tensor under a stand-in: one NaN, expanded to the full shape.

    A custom autograd function bypasses `__torch_function__`, so its gradient would arrive here and be lost. That is
    why the backward pass raises.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, shape: Sequence[int]) -> Tensor:
        return local.new_full((), float("nan")).expand(shape)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise RecipeError(
            "A torch.autograd.Function was given hidden states or logits of which each rank holds a part. "
            "Pass it a .clone() of them, which gathers them."
        )
