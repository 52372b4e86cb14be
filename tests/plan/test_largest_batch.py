"""The largest batch of each GPU in a plan over all of them."""

from optforge.estimate.estimator import Estimator
from optforge.plan.candidates import Candidate
from optforge.plan.largest_batch import LargestBatches
from tests.estimate.test_estimate import workload
from tests.helpers import recipe_of


def test_earlier_gpus_leave_the_answer_exact_and_one_as_large_saves_tries(monkeypatch):
    work = workload(2, 2048, width=1024, heads=8, layers=2)
    recipe = recipe_of("precision=bf16")
    tried = []
    with_batch = Estimator.with_batch
    monkeypatch.setattr(Estimator, "with_batch", lambda self, size: tried.append(size) or with_batch(self, size))

    def search(searches, estimator):
        tried.clear()
        best = Candidate(recipe, 1, estimator.estimate(recipe, 1), compile_s=0)
        return searches.of(estimator, best), len(tried)

    small, large = (Estimator(work, "h100", "learned", limit_gb=limit) for limit in (10, 20))
    experienced = LargestBatches()
    search(experienced, small)
    largest, _ = search(experienced, large)
    largest_alone, tries_alone = search(LargestBatches(), large)

    assert largest == largest_alone
    assert search(experienced, large) == (largest, 2)  # One size fits, and the next does not.
    assert tries_alone > 2
    assert large.with_batch(largest).estimate(recipe, 1).verdict == "fits"
    assert large.with_batch(largest + 1).estimate(recipe, 1).verdict != "fits"
