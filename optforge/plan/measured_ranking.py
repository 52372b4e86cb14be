"""plan.measure: runs the best candidates on this machine, ranks them by what they took, and verifies the winner."""

from dataclasses import replace
from typing import NamedTuple

from optforge.plan.candidates import Candidate, Plan
from optforge.plan.evaluator import Evaluator
from optforge.plan.measure import Measurement, measure, time_in_turn
from optforge.recipe.settings import PlanSettings
from optforge.reporting.console import size
from optforge.reporting.progress import Show
from optforge.runtime.memory import is_out_of_memory
from optforge.verify.verdict import verify

_TOO_CLOSE_TO_CALL = 1.3  # a machine's speed can drift by this factor between one measurement and the next


class MeasuredRanking(NamedTuple):
    """The candidates after their measurement."""

    ranked: list[Candidate]  # first those that ran, by their measurements, and then those that were not tried
    failed: list[Candidate]


def rank_by_measurement(
    candidates: list[Candidate], evaluator: Evaluator, settings: PlanSettings, show: Show
) -> MeasuredRanking:
    """Runs the first `settings.measure` candidates. If none of those runs, it goes on down the list until one does."""
    estimator = evaluator.estimator
    assert estimator.device
    untried = list(candidates)
    ran: list[Candidate] = []
    failed: list[Candidate] = []
    while untried and (len(ran) + len(failed) < settings.measure or not ran):
        candidate = untried.pop(0)
        show(f"Running {' '.join(candidate.overrides)}", len(ran) + len(failed), settings.measure)
        measured = measure(estimator.workload, candidate.recipe, evaluator.ranks, estimator.device)
        needed = measured.peak_reserved_bytes + candidate.estimate.context_bytes
        if measured.status == "ok" and settings.memory_limit_gb and needed > candidate.estimate.capacity_bytes:
            reason = f"it took {size(needed)}, which is past the limit."
            measured = replace(measured, status="out_of_memory", reason=reason)
        candidate = replace(candidate, measured=measured)
        if measured.status == "ok":
            ran.append(candidate)
        else:
            failed.append(candidate)

    if settings.objective == "speed":
        ran = _with_close_ones_timed_again(ran, evaluator, show)
        ran.sort(key=lambda candidate: candidate.run_s(evaluator.steps))
    else:
        ran.sort(key=lambda candidate: _measurement(candidate).peak_reserved_bytes)
    return MeasuredRanking(ran + untried, failed)


def with_verified_winner(plan: Plan, evaluator: Evaluator) -> Plan:
    """Returns the plan with the verdict of `verify` on its first candidate, or with a note if that does not fit."""
    workload = evaluator.estimator.workload
    try:
        verdict = verify(
            workload.make_model,
            lambda: workload.take(workload.batch_size),
            plan.candidates[0].recipe,
            optimizer=workload.optimizer,
            ranks=evaluator.ranks,
            device=evaluator.estimator.device,
            **workload.options.as_keywords(),
        )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) and "OutOfMemoryError" not in str(error):
            raise
        note = "The winner is not verified: the plain loop does not fit. Run task=verify with a smaller batch."
        return replace(plan, notes=(*plan.notes, note))
    return replace(plan, verdict=verdict)


def _with_close_ones_timed_again(ran: list[Candidate], evaluator: Evaluator, show: Show) -> list[Candidate]:
    """Times the candidates that are close to the fastest a second time, in turn, if they fit on one device together."""
    estimator = evaluator.estimator
    assert estimator.device
    if len(ran) < 2 or evaluator.ranks > 1:
        return ran
    fastest_s = min(candidate.run_s(evaluator.steps) for candidate in ran)
    close = [candidate for candidate in ran if candidate.run_s(evaluator.steps) < _TOO_CLOSE_TO_CALL * fastest_s]
    needed_together = sum(_measurement(candidate).peak_reserved_bytes for candidate in close)
    half_of_the_memory = estimator.hardware.memory_gb * 2**30 / 2
    if len(close) < 2 or needed_together > half_of_the_memory:
        return ran

    show("Timing the best in turn", 0, 1)
    recipes = [candidate.recipe for candidate in close]
    new_times = dict(zip(recipes, time_in_turn(estimator.workload, recipes, estimator.device), strict=True))
    updated = []
    for candidate in ran:
        if candidate.recipe in new_times:
            measured = replace(_measurement(candidate), step_time_ms=new_times[candidate.recipe])
            candidate = replace(candidate, measured=measured)
        updated.append(candidate)
    return updated


def _measurement(candidate: Candidate) -> Measurement:
    assert candidate.measured
    return candidate.measured
