"""How far a training's outcome is from that of the reference, and how far it may be.

All errors are relative. For a parameter, it is the update that is compared and not the weight: a few steps move a
weight so little that one which never moved would still look right. An update's error is 0 if it equals the
reference's, and 1 if the weight stayed where it was.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from optforge.recipe.options.option import Tolerance
from optforge.verify.trials import Outcome

Quantity = Literal["loss", "grad_norm", "update", "optimizer_state", "buffer"]
Errors = dict[tuple[Quantity, str], float]  # The keys are those of a `Check`: its quantity and its name.

# However noisy the model, a weight that does not move (error 1) and a gradient off by two (0.5 or more) must fail.
_WIDEST_TOLERANCES = {"loss": 0.25, "grad_norm": 0.3, "update": 0.9, "optimizer_state": 0.45, "buffer": 0.45}
# A tolerance widens to this many times the error of the control.
_CONTROL_MARGIN = 3
# A gradient under this share of the model's typical gradient is taken for rounding noise.
_NEGLIGIBLE_GRADIENT = 1e-4


@dataclass(frozen=True)
class Check:
    """One comparison between the training under a recipe and the plain loop.

    Attributes:
        quantity: What was compared: a step's "loss" or "grad_norm", a parameter's "update" over all steps or the norm
            of its "optimizer_state", or a "buffer" such as BatchNorm's running mean.
        name: The step, as in "step 2", or the name of the parameter or buffer.
        error: The difference from the plain loop, relative to the plain loop's value.
        tolerance: The largest error that passes.
    """

    quantity: Quantity
    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.tolerance


class Differences(NamedTuple):
    """How one outcome differs from another.

    Attributes:
        errors: The relative error of everything that was compared.
        storage_rounding: For each parameter, how much of its update's error may come from the dtype it is stored in.
    """

    errors: Errors
    storage_rounding: dict[str, float]


def compare(outcome: Outcome, reference: Outcome) -> Differences:
    """Returns how `outcome` differs from `reference`, which has to come from a plain loop."""
    errors = _step_errors("loss", outcome.losses, reference.losses)
    errors |= _step_errors("grad_norm", outcome.grad_norms, reference.grad_norms)
    storage_rounding = {}

    gradient_rms = {
        name: gradient.square().mean().sqrt().item()
        for name, gradient in reference.gradients.items()
        if gradient.numel()
    }
    negligible = 0.0
    if gradient_rms:
        upper_quartile = sorted(gradient_rms.values())[len(gradient_rms) * 3 // 4]
        negligible = _NEGLIGIBLE_GRADIENT * upper_quartile

    for name in reference.after:
        if name not in outcome.after:
            errors["update", name] = math.inf
        elif name not in gradient_rms:
            errors |= _untrained_errors(name, outcome, reference)
        elif 0 < gradient_rms[name] < negligible:
            # This gradient is zero in exact arithmetic, as for the bias of a key, and Adam magnifies its noise.
            continue
        else:
            error, rounding = _update_error(name, outcome, reference, max(gradient_rms[name], negligible))
            errors["update", name] = error
            storage_rounding[name] = rounding
            errors |= _optimizer_state_errors(name, outcome, reference)
    return Differences(errors, storage_rounding)


def make_checks(
    differences: Differences,
    allowed: Tolerance,
    control_errors: Errors | None = None,
    fixed_tolerance: float | None = None,
) -> list[Check]:
    """Gives each error its tolerance, and returns the checks with the worst first.

    Args:
        differences: The errors to check.
        allowed: The tolerance of each quantity.
        control_errors: The errors of a plain loop that only rounds as the recipe's precision does. They widen the
            tolerances.
        fixed_tolerance: One tolerance for everything, in place of all that.
    """
    control_errors = control_errors or {}
    # One control is one draw of the noise, so any check may be as far off as the control's upper decile.
    upper_deciles = _upper_deciles(control_errors)
    checks = []
    for (quantity, name), error in differences.errors.items():
        noise = max(upper_deciles.get(quantity, 0.0), control_errors.get((quantity, name), 0.0))
        widened = min(_CONTROL_MARGIN * noise, _WIDEST_TOLERANCES[quantity])
        tolerance = max(getattr(allowed, quantity), widened)
        if quantity == "update":
            tolerance += differences.storage_rounding.get(name, 0.0)
        checks.append(Check(quantity, name, error, fixed_tolerance or tolerance))
    return worst_first(checks)


def worst_first(checks: Iterable[Check]) -> list[Check]:
    """Sorts checks by how much of its tolerance each error takes."""
    return sorted(checks, key=lambda check: -check.error / check.tolerance)


def passes(checks: list[Check]) -> bool:
    """Returns whether checks that are sorted with the worst first all pass."""
    return checks[0].ok


def _step_errors(quantity: Quantity, values: list[float], expected_values: list[float]) -> Errors:
    errors: Errors = {}
    for step, (value, expected) in enumerate(zip(values, expected_values, strict=True), 1):
        # A value that has fallen close to zero is judged against where it started.
        size = max(abs(expected), 0.1 * abs(expected_values[0]))
        errors[quantity, f"step {step}"] = _relative(abs(value - expected), size)
    return errors


def _update_error(name: str, outcome: Outcome, reference: Outcome, typical_gradient: float) -> tuple[float, float]:
    """Returns the error of a parameter's update, and how much of that the dtype it is stored in may cause."""
    # Adam moves an element whose first gradient is tiny by a full step, in a direction that rounding picks. So an
    # element counts less the further its gradient is below the typical one. One with no gradient counts fully.
    gradient = reference.gradients[name]
    importance = torch.where(gradient == 0, 1.0, (gradient / max(typical_gradient, 1e-30)).clamp(max=1))
    update = _change_in(outcome, name) * importance
    expected = _change_in(reference, name) * importance
    expected_norm = expected.norm().item()
    error = _relative((update - expected).norm().item(), expected_norm)

    # Each step rounds every element that moves by up to half an ulp, and the steps' roundings add as a random walk.
    stored = outcome.after[name]
    norm_of_moving = (_widened(stored) * importance * (expected != 0)).norm().item()
    rounding = torch.finfo(stored.dtype).eps / 2 * len(outcome.losses) ** 0.5 * norm_of_moving
    return error, _relative(rounding, expected_norm)


def _optimizer_state_errors(name: str, outcome: Outcome, reference: Outcome) -> Errors:
    """Returns the largest error among the norms of a parameter's optimizer state, if it has any to compare."""
    expected_norms = reference.state_norms.get(name)
    # In fp16, the squares of gradients underflow.
    if not expected_norms or outcome.after[name].dtype == torch.float16:
        return {}
    norms = outcome.state_norms.get(name, {})
    errors = [_relative(abs(norms.get(key, 0.0) - expected), expected) for key, expected in expected_norms.items()]
    return {("optimizer_state", name): max(errors)}


def _untrained_errors(name: str, outcome: Outcome, reference: Outcome) -> Errors:
    """Returns the error of a tensor that has no gradient: a buffer, or a frozen weight, which must not change."""
    # A batch that fp16 ran again has also changed the running statistics again.
    if outcome.repeated_batches and not torch.equal(reference.after[name], reference.before[name]):
        return {}
    expected = _change_in(reference, name)
    difference = (_change_in(outcome, name) - expected).norm().item()
    if not expected.any():
        return {("update", name): _relative(difference, 0.0)}
    size = max(expected.norm().item(), _widened(reference.after[name]).norm().item())
    return {("buffer", name): _relative(difference, size)}


def _upper_deciles(errors: Errors) -> dict[Quantity, float]:
    by_quantity: dict[Quantity, list[float]] = defaultdict(list)
    for (quantity, _), error in errors.items():
        by_quantity[quantity].append(error if math.isfinite(error) else 0.0)
    return {quantity: sorted(values)[len(values) * 9 // 10] for quantity, values in by_quantity.items()}


def _change_in(outcome: Outcome, name: str) -> Tensor:
    return _widened(outcome.after[name]) - _widened(outcome.before[name])


def _widened(tensor: Tensor) -> Tensor:
    """Returns the tensor in fp32, unless that would lose anything."""
    return tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()


def _relative(difference: float, size: float) -> float:
    """Returns `difference / size`. That is 0 for no difference, and infinite where it would be undefined."""
    if difference == 0:
        return 0.0
    if size == 0 or not math.isfinite(difference / size):
        return math.inf
    return difference / size
