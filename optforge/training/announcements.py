"""What the ranks tell each other twice in a step, so that they run the same collectives even when their data is uneven.

Before the passes, each rank announces its number of micro-batches and of tokens. A rank with fewer micro-batches than
the others fills up with padding ones, which run and have no weight:

    rank 0:   A B C              rank 0 runs:   A  B  C
    rank 1:   D                  rank 1 runs:   D (D)(D)
    rank 2:   no data            rank 2 runs:  (A)(A)(A)

Before the update, each rank announces what it has seen of the loss and the weights. These messages are a few numbers
on the host (see `Lockstep`), so they never wait for a GPU.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from optforge.batches.micro_batches import MicroBatch
from optforge.errors import RecipeError
from optforge.parallel.mesh import Mesh
from optforge.parallel.sync.lockstep import Action, Lockstep, Message
from optforge.runtime.trees import tensors_in

DIFFERENT_BATCHES = (
    "were given different batches. Choose each rank's share by run.data_rank, not by its rank, and draw any random "
    "augmentation from a generator of its own."
)

_BATCHES_COMPARED_BY_CONTENT = 3  # Later ones are compared only by their shapes, which costs no copy to the host.

# A message has room for three numbers, so these flags share one.
_HAS_SUM = 1
_MET_NEW_TERM = 2
_HAS_GUESSED_COUNTS = 4


class BatchAnnouncement(NamedTuple):
    """One rank's message before its passes."""

    micro_batches: float
    tokens: float
    checksum: float  # Of the batch, where several ranks have to be given the same one. Otherwise zero.


class UpdateAnnouncement(NamedTuple):
    """One rank's message before the update."""

    checksum: float  # Of which weights it has used, which buffers it has changed, and the names of its metrics.
    has_sum: bool
    met_new_term: bool
    has_guessed_counts: bool

    def as_numbers(self) -> tuple[float, float]:
        """Returns the values of its message."""
        flags = _HAS_SUM * self.has_sum
        flags += _MET_NEW_TERM * self.met_new_term
        flags += _HAS_GUESSED_COUNTS * self.has_guessed_counts
        return self.checksum, flags

    @classmethod
    def of(cls, message: Message) -> "UpdateAnnouncement":
        """Reads a message whose values came from `as_numbers`."""
        checksum, packed_flags, *_ = message.values
        flags = int(packed_flags)
        return cls(checksum, bool(flags & _HAS_SUM), bool(flags & _MET_NEW_TERM), bool(flags & _HAS_GUESSED_COUNTS))


class AgreedBatch(NamedTuple):
    """What this rank runs, once all ranks have announced their batches."""

    micro_batches: list[MicroBatch]  # With padding, so that every rank has as many.
    global_tokens: float  # The labels of all data-parallel ranks, ignored ones included.


class BatchAgreement:
    """Writes this rank's announcement of a batch, and reads those of all ranks.

    Attributes:
        padded_micro_batches: How many padding micro-batches all ranks together have run so far.
    """

    def __init__(self, mesh: Mesh, lockstep: Lockstep) -> None:
        self.data_group = mesh.data_group
        self.lockstep = lockstep
        self.padded_micro_batches = 0
        self._model_parallel_size = mesh.layout.sample_ranks
        self._ranks_get_same_batch = self._model_parallel_size > 1 or mesh.layout.pipeline > 1
        self._content_checks_left = _BATCHES_COMPARED_BY_CONTENT

    def announcement_of(self, micro_batches: Sequence[MicroBatch], local_tokens: float) -> BatchAnnouncement:
        """Returns this rank's message."""
        checksum = self._checksum_of(micro_batches) if self._ranks_get_same_batch else 0
        return BatchAnnouncement(len(micro_batches), local_tokens, checksum)

    def agreed_batch(self, action: Action, micro_batches: list[MicroBatch], messages: list[Message]) -> AgreedBatch:
        """Pads this rank's micro-batches, and adds up the tokens. A rank that announced another action has none."""
        sizes = []
        global_tokens = 0.0
        for message in messages[:: self._model_parallel_size]:  # The ranks in between have the same batch.
            if message.action is action:
                announced = BatchAnnouncement(*message.values)
                sizes.append(int(announced.micro_batches))
                global_tokens += announced.tokens
            else:
                sizes.append(0)
        most = max(sizes)
        if most == 0:
            raise RecipeError("The batch is empty on every rank. Pass inputs with at least one sample.")

        example = micro_batches[0] if micro_batches else None
        if min(sizes) == 0:  # A rank with no data has to borrow a micro-batch.
            donor = sizes.index(most)
            offered = micro_batches[0].to(torch.device("cpu")) if self.data_group.rank == donor else None
            example = self.data_group.broadcast(offered, donor)
        assert example is not None

        self.lockstep.expect_passes(action, most)
        self.padded_micro_batches += most * len(sizes) - sum(sizes)
        padding = [replace(example, is_padding=True) for _ in range(most - len(micro_batches))]
        return AgreedBatch(micro_batches + padding, global_tokens)

    def check_model_parallel_ranks_agree(self, messages: list[Message]) -> None:
        """Raises unless the tensor- and context-parallel ranks of each sample make the same call on the same batch."""
        for rank, message in enumerate(messages):
            first_of_group = messages[rank - rank % self._model_parallel_size]
            if message.action is not first_of_group.action:
                raise self.lockstep.disagreement(messages)
            if message != first_of_group and message.action is not Action.UPDATE:
                raise RecipeError(f"Ranks that share a sample {DIFFERENT_BATCHES}")

    def _checksum_of(self, micro_batches: Sequence[MicroBatch]) -> int:
        tensors = tensors_in([(micro_batch.inputs, micro_batch.target) for micro_batch in micro_batches])
        checksum = zlib.crc32(repr([tensor.shape for tensor in tensors]).encode())
        if self._content_checks_left > 0:
            self._content_checks_left -= 1
            for tensor in tensors:
                content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                checksum = zlib.crc32(content, checksum)  # type: ignore[arg-type]
        return checksum
