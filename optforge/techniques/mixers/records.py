"""Where the records of a row begin, and how they are taken out of it and put back.

Code that cannot be told about records gets them as the rows of a batch. One call for each record would leave a GPU
waiting for launches, and one call for all would compute the padding again. So records of similar lengths share a call,
and are padded on the right, where causal code never looks:

    a a a a b c c c    ->    a a a a    and    b
                             c c c .
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A further call costs a GPU about as long as this many tokens do. A CPU loses next to nothing by it.
_TOKENS_A_CALL_ON_GPU = 512


class Records(NamedTuple):
    """The records of one call of the decoder. No record crosses the end of a row.

    Attributes:
        cu_seqlens: The offset of each record in the flattened rows, and then their total, on the device. A record may
            be empty.
        lengths: The length of each record, on the host. It is None in a CUDA graph, which serves any lengths.
        attending: The offset from which on the tokens are leading pads or filler, if there are leading pads.
    """

    cu_seqlens: Tensor
    lengths: tuple[int, ...] | None
    attending: Tensor | None = None

    def seq_idx(self, rows: int, length: int) -> Tensor:
        """Returns the number of each token's record, as (rows, length). It is less than `len(cu_seqlens)`."""
        ends = self.cu_seqlens[1:].contiguous()
        tokens = torch.arange(rows * length, device=ends.device, dtype=ends.dtype)
        return torch.searchsorted(ends, tokens, right=True, out_int32=True).view(rows, length)


class Group(NamedTuple):
    """Records that share one call, with the longest first."""

    starts: np.ndarray
    lengths: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the length of the call's batch."""
        return len(self.lengths), int(self.lengths[0])

    @property
    def real(self) -> np.ndarray:
        """A mask of the call's batch that is false for the padding."""
        return np.arange(self.lengths[0]) < self.lengths[:, None]

    @property
    def tokens(self) -> np.ndarray:
        """For each place in the call's batch, the offset of its token. The padding repeats a record's last token."""
        return self.starts[:, None] + np.minimum(np.arange(self.lengths[0]), self.lengths[:, None] - 1)


def padding_worth_a_call(device: torch.device) -> int:
    """Returns how many tokens of padding may be computed to save one call."""
    return 0 if device.type == "cpu" else _TOKENS_A_CALL_ON_GPU


def group_records(starts: np.ndarray, lengths: np.ndarray, most_padding: int | None) -> list[Group]:
    """Groups the records that are not empty, so that none gets more than `most_padding`. None leaves each alone."""
    members: list[list[int]] = []
    for record in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]:
        if members and most_padding is not None and lengths[members[-1][0]] - lengths[record] <= most_padding:
            members[-1].append(record)
        else:
            members.append([record])
    return [Group(starts[records], lengths[records]) for records in members]


class Regrouping:
    """Moves tensors between a batch of `shape`, which is (rows, length), and the batches of its `groups`."""

    def __init__(self, groups: list[Group], shape: tuple[int, int], device: torch.device) -> None:
        self.groups = groups
        self.shape = shape
        taken = np.concatenate([group.tokens.flatten() for group in groups])
        is_real = np.concatenate([group.real.flatten() for group in groups])
        put_back = np.zeros(shape[0] * shape[1], dtype=np.int64)  # A token outside any record repeats the first output.
        put_back[taken[is_real]] = np.flatnonzero(is_real)

        indices = torch.from_numpy(np.concatenate([taken, is_real, put_back]).astype(np.int64))
        if device.type == "cuda":
            indices = indices.pin_memory().to(device, non_blocking=True)
        self._taken, self._is_real, self._put_back = indices.split([len(taken), len(taken), len(put_back)])

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Returns the tensor for each group. One that has no entry for each token goes to all groups as it is."""
        rows, length = self.shape
        for dim in (0, 1):  # Multimodal rotary positions have their three axes before the rows.
            if tensor.shape[dim : dim + 2] in ((rows, length), (1, length)):
                in_rows = tensor.expand(*tensor.shape[:dim], rows, *tensor.shape[dim + 1 :])
                return self._as_batches(in_rows.flatten(dim, dim + 1).index_select(dim, self._taken), dim)
        return [tensor] * len(self.groups)

    def padding_masks(self) -> list[Tensor]:
        """Returns each group's 2D attention mask."""
        return self._as_batches(self._is_real, 0)

    def join(self, tensors: tuple[Tensor, ...]) -> Tensor | None:
        """The inverse of `split`. It returns None for results that are not by token, such as attention weights."""
        pairs = list(zip(tensors, self.groups, strict=True))
        if all(_is_by_token(tensor, group) for tensor, group in pairs):
            flat = torch.cat([tensor.flatten(0, 1) for tensor in tensors])
            return flat.index_select(0, self._put_back).unflatten(0, self.shape)
        if all(tensor.shape[:1] == (group.real.size,) for tensor, group in pairs):  # Router logits are flat.
            return torch.cat(tensors).index_select(0, self._put_back)
        return None

    def _as_batches(self, taken: Tensor, dim: int) -> list[Tensor]:
        shapes = [group.shape for group in self.groups]
        parts = taken.split([rows * length for rows, length in shapes], dim)
        return [part.unflatten(dim, shape) for part, shape in zip(parts, shapes, strict=True)]


def _is_by_token(tensor: Tensor, group: Group) -> bool:
    rows, length = group.shape
    is_attention_weights = tensor.shape[2:] == (length, length)  # Their heads may be as many as the tokens.
    return tensor.shape[:2] == (rows, length) and not is_attention_weights
