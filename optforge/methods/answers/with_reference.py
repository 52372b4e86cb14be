"""The base of the methods that hold the model near a reference, which by default is the model as it starts.

No second model is ever kept. The reference's log-probability of each answer comes from one of two places:

- jobs/reference.py has computed it for all samples before the first step, and the batch brings it along.
- Otherwise the model has LoRA adapters that started from nothing, and a pass with those switched off gives it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from optforge.batches.micro_batches import MicroBatch
from optforge.data.samples import Batch, Sample
from optforge.interface import Interface
from optforge.losses.method_loss import Scorer
from optforge.methods.answers.batches import Tokens, TwoAnswers, answer_logprobs, stacked_extra, two_answer_batch
from optforge.methods.method import REFERENCE, Reference


@dataclass(frozen=True)
class WithReference(TwoAnswers):
    """The settings of the reference. conf/method/dpo.yaml says what they do."""

    reference: str | None = None
    cache_reference: Literal["auto"] | bool = "auto"

    def needed_reference(self) -> Reference | None:
        return Reference(self.reference, self.cache_reference, answer_logprobs)


def batch_with_reference(
    samples: Sequence[Sample], sides: Sequence[tuple[Tokens, Tokens]], interface: Interface, seq_len: int
) -> Batch:
    """Returns `two_answer_batch`, with the reference's log-probabilities if the samples have them."""
    inputs, target = two_answer_batch(sides, interface, seq_len)
    if REFERENCE in samples[0].extra:
        target[REFERENCE] = stacked_extra(samples, REFERENCE)
    return inputs, target


def with_reference(micro_batch: MicroBatch, scorer: Scorer) -> MicroBatch:
    """Returns a micro-batch of rows whose target has the reference's log-probabilities, as (samples, 2)."""
    if REFERENCE in micro_batch.target:
        return micro_batch
    logprobs = scorer.score(micro_batch, answer_logprobs, adapters=False)
    return replace(micro_batch, target=micro_batch.target | {REFERENCE: logprobs.view(-1, 2)})
