"""Decides whether the outcome of a recipe is close enough to a plain loop, and to which one.

Rounding alone moves some models far, so no fixed tolerance suits them all. There are up to three tries:

1. The errors against the fp32 loop are within the tolerances of the recipe's options.
2. They are within three times those of a control, which is a plain loop that only rounds as the recipe's precision
   does. If bf16 autocast moves a plain loop's updates by 15%, the recipe's may be 45% off.
3. If the control is itself too far from fp32, the errors against the control are within the tolerances.
"""

from typing import NamedTuple, get_args

import torch

from optforge.parallel.sync.batch_norm import batch_norms, uses_batch_statistics
from optforge.recipe.layout import Layout
from optforge.recipe.options.option import Tolerance
from optforge.recipe.recipe import Recipe, tolerance_of
from optforge.training.gradient_cache import BY_GRADIENT_CACHE
from optforge.verify.differences import Check, Differences, Errors, Quantity, compare, make_checks, passes, worst_first
from optforge.verify.plain_loop import PlainLoop, unquantized_first_loss
from optforge.verify.sampled_gradients import couples_samples, is_random
from optforge.verify.trials import Outcome, Split, Trials

# The control of an fp32 recipe starts from weights that differ by this much, which is in their last two bits.
_FP32_NOISE = 4 * torch.finfo(torch.float32).eps


class _Control(NamedTuple):
    outcome: Outcome
    errors: Errors  # These are against the fp32 loop.


class Judge:
    """Runs the plain loops, each only once, and checks outcomes against them. Only the first rank has one.

    Attributes:
        notes: What the user should know about how the comparison was made.
        reference: The name of the plain loop that the errors are against.
        coupled: Whether the samples of a batch affect each other.
        needs_own_statistics: Whether each micro-batch has to keep its own BatchNorm statistics, on both sides.
    """

    def __init__(self, trials: Trials, fixed_tolerance: float | None) -> None:
        """Examines the model, and sets `trials.seeds_each_micro_batch` if that is random."""
        self._trials = trials
        self._fixed_tolerance = fixed_tolerance
        self._fp32_outcomes: dict[tuple[object, ...], Outcome] = {}
        self._controls: dict[tuple[object, ...], _Control] = {}
        self.notes: list[str] = []
        self.reference = "fp32"

        model = trials.new_model().to(trials.world.device)
        if any(weight.is_floating_point() and weight.dtype.itemsize < 4 for weight in model.parameters()):
            model.float()
        if trials.dropout_layers:
            self.notes.append(f"Dropout is off on both sides ({trials.dropout_layers} rates).")

        draws_random_numbers = is_random(trials, model)
        trials.seeds_each_micro_batch = draws_random_numbers
        if draws_random_numbers:
            self.notes.append("The model draws random numbers, so both sides run the same pieces with the same seeds.")
        # The gradients of a random model differ in any case, and so cannot show coupling.
        self.coupled = not draws_random_numbers and couples_samples(trials, model)

        self._has_batch_norm = any(map(uses_batch_statistics, batch_norms(model).values()))
        self.needs_own_statistics = self._has_batch_norm and draws_random_numbers
        if self.needs_own_statistics:
            self.notes.append("So each piece also keeps its own BatchNorm statistics, as under allow_resplit=true.")

    def checks(self, outcome: Outcome, recipe: Recipe) -> list[Check]:
        """Returns the checks of what a training under `recipe` did, with the worst first."""
        split = self._reference_split(outcome, recipe)
        checks = self._training_checks(outcome, recipe, split)
        if recipe.quantization.is_on:
            checks = worst_first([*checks, self._quantization_check(recipe, split)])
        return checks

    def _reference_split(self, outcome: Outcome, recipe: Recipe) -> Split:
        """Returns how the plain loop cuts its batches: not at all, unless that would have to give another result."""
        joins_outputs = outcome.applied.get("loss_rule") == BY_GRADIENT_CACHE
        # A run makes a split exact by sharing BatchNorm's statistics, or by a gradient cache for a coupled loss.
        is_made_exact = not recipe.allow_resplit if self._has_batch_norm else joins_outputs
        follows_run = self._trials.seeds_each_micro_batch or (self.coupled and not is_made_exact)
        if self.coupled:
            reference = "a plain loop over the same pieces" if follows_run else "a plain loop on the whole batch"
            note = f"The model or its loss couples the samples of a batch. The reference is {reference}."
            if note not in self.notes:
                self.notes.append(note)
        if not follows_run:
            return Split(joins_outputs=joins_outputs)
        layout = Layout.of(recipe, self._trials.world.size)
        micro_batch = outcome.applied["micro_batch"] if recipe.micro_batch == "auto" else recipe.micro_batch
        return Split(micro_batch, layout.data_ranks, layout.pipeline, joins_outputs)

    def _training_checks(self, outcome: Outcome, recipe: Recipe, split: Split) -> list[Check]:
        """Makes the three tries of this file's header, and returns the checks of the one that decides."""
        fp32 = self._fp32_outcome(recipe, split)
        allowed = _at_least(tolerance_of(recipe), fp32.optimizer_tolerance)
        differences = compare(outcome, fp32)
        self._note_updates_lost_to_rounding(differences)
        checks = make_checks(differences, allowed, fixed_tolerance=self._fixed_tolerance)
        if passes(checks) or self._fixed_tolerance:
            return checks

        precision = allowed.rounding
        control = self._control(recipe, split, allowed)
        widened_checks = make_checks(differences, allowed, control.errors)
        if passes(widened_checks):
            self.notes.append(f"The tolerances are widened to what {precision} rounding does to the plain loop itself.")
            return widened_checks

        # No tolerance can be wide enough for a model that autocast moves this far, and still catch a fault.
        control_checks = make_checks(differences._replace(errors=control.errors), allowed)
        if allowed.control_is_alike and not passes(control_checks):
            checks_against_control = make_checks(compare(outcome, control.outcome), allowed, control.errors)
            if passes(checks_against_control):
                self.reference = f"{precision} autocast"
                loss_error = max(check.error for check in control_checks if check.quantity == "loss")
                self.notes.append(
                    f"This model is sensitive to {precision}: under torch's own autocast, the plain loop's loss is "
                    f"{loss_error:.1%} from that in fp32. So the errors are those against the autocast loop."
                )
                return checks_against_control
        return widened_checks

    def _quantization_check(self, recipe: Recipe, split: Split) -> Check:
        """Checks the rounding of quantized weights, which both sides train on and so no other check sees."""
        rounded_loss = self._fp32_outcome(recipe, split).losses[0]
        unrounded_loss = unquantized_first_loss(self._trials, split)
        error = abs(rounded_loss - unrounded_loss) / (abs(unrounded_loss) or 1)
        allowed = recipe.quantization.loss_tolerance
        self.notes.append(
            f"The plain loop trains on the same rounded weights. Rounding them moves the first loss from "
            f"{unrounded_loss:.4f} to {rounded_loss:.4f}, by {error:.1%}; {allowed:.0%} is allowed."
        )
        return Check("loss", "the rounded weights", error, self._fixed_tolerance or allowed)

    def _fp32_outcome(self, recipe: Recipe, split: Split) -> Outcome:
        key = (split, recipe.quantization)
        if key not in self._fp32_outcomes:
            self._fp32_outcomes[key] = PlainLoop(self._trials, recipe, split).train()
        return self._fp32_outcomes[key]

    def _control(self, recipe: Recipe, split: Split, allowed: Tolerance) -> _Control:
        key = (split, recipe.quantization, allowed.rounding)
        if key not in self._controls:
            if allowed.control_dtype:
                loop = PlainLoop(self._trials, recipe, split, autocast=getattr(torch, allowed.control_dtype))
            else:
                loop = PlainLoop(self._trials, recipe, split, noise=_FP32_NOISE)
            outcome = loop.train()
            del loop  # It holds a model and its optimizer.
            self._controls[key] = _Control(outcome, compare(outcome, self._fp32_outcome(recipe, split)).errors)
        return self._controls[key]

    def _note_updates_lost_to_rounding(self, differences: Differences) -> None:
        lost = [name for name, share in differences.storage_rounding.items() if share > 0.5]
        if lost:
            self.notes.append(
                f"The updates of {len(lost)} parameters, such as {lost[0]}, are largely lost to rounding in "
                "storage, so they are hardly checked. Use a higher rate, or fp32 master weights."
            )


def _at_least(tolerance: Tolerance, other: Tolerance) -> Tolerance:
    """Returns `tolerance` with the limit of each quantity raised to that in `other`."""
    limits = {name: max(getattr(tolerance, name), getattr(other, name)) for name in get_args(Quantity)}
    return tolerance._replace(**limits)
