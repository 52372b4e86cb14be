"""What the normalizer asks of the inference of a count, so that it does not have to import losses/infer/."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from optforge.batches.micro_batches import MicroBatch
from optforge.losses.counts import LossCounts, Share
from optforge.losses.scoring import Scored

WHOLE_BATCH = "whole batch"  # The description of a loss that was never split.
STATE_TERMS = "To state the terms, make the loss {name: term}, and have count_fn return {name: count}."


@dataclass
class LossReport:
    """What a run has found out about its loss. Where the counts are stated, only `description` ever changes.

    Attributes:
        is_in_model: Whether the model computes the loss, so that it cannot be called again on other outputs.
        description: How the loss is weighted, in words. It is `applied["loss_rule"]`.
        difference: The largest relative difference that was measured between the gradient of a split batch and that
            of the same batch in one piece. It is `applied["loss_split_error"]`.
        mismatch: Why a split changes the update, once that is known.
        coupling: How much one sample's gradient depends on the others, as replay.py has measured in a user's loop.
        met_new_term: Whether this update's loss had a term that the checks have never seen.
        has_guessed_counts: Whether this update had to guess the count of a micro-batch that had not run yet.
    """

    is_in_model: bool
    description: str | None = None
    difference: float | None = None
    mismatch: str | None = None
    coupling: float | None = None
    met_new_term: bool = False
    has_guessed_counts: bool = False

    def note_mismatch(self, reason: str) -> None:
        """Keeps the first reason that is given."""
        self.mismatch = self.mismatch or reason

    def note_difference(self, difference: float) -> None:
        """Keeps the largest difference that is given."""
        self.difference = max(difference, self.difference or 0)


@dataclass(frozen=True)
class MicroBatchContext:
    """One micro-batch, and its place in the update or evaluation.

    Attributes:
        micro_batch: It is on the device.
        loss_counts: The totals so far.
        batch: All of this rank's micro-batches of the same batch, not yet on the device.
        is_last: Whether it is the last of `batch`.
        is_checking: Whether all ranks check the inferred counts in this update, which takes collectives.
    """

    micro_batch: MicroBatch
    loss_counts: LossCounts
    batch: Sequence[MicroBatch]
    is_last: bool
    is_checking: bool

    @property
    def is_first(self) -> bool:
        """Whether it is the first of its update or evaluation."""
        return self.loss_counts.micro_batches == 0


class InferredShares(NamedTuple):
    """The loss of one micro-batch, by slot, with the inferred counts."""

    shares: list[Share]
    is_constant: bool  # Whether the loss function found no labels and returned a zero that may reach no output.


class CountInference(Protocol):
    """Finds the counts of a loss that states none. losses/infer/inference.py implements it."""

    def score(self, context: MicroBatchContext, output: Any) -> Scored:
        """Calls the loss function in such a way that its graph can be read, even in an evaluation."""

    def shares(self, context: MicroBatchContext, scored: Scored) -> InferredShares:
        """Reads the counts. `scored` comes from `score`, or from a loop of the user's own."""

    def join_check(self, context: MicroBatchContext, scored: Scored) -> None:
        """Takes part in the collectives of a check, on a rank whose own count is stated while another's is not."""

    def finish_check(self, loss_counts: LossCounts, is_last_check: bool) -> None:
        """Ends an update or evaluation that was checked, and writes what the ranks found into the report."""
