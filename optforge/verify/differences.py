"""How far one trace is from the reference, and how far it may be."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from optforge.recipe.options.option import Tolerance
from optforge.verify.trials import Outcome


@dataclass(frozen=True)
class Check:
    quantity: str  # "loss", "grad_norm", "update", "optimizer_state" or "buffer"
    name: str  # the step or the parameter
    error: float  # relative to the reference
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


# However noisy the model, a weight that does not move (error 1) and a gradient off by two (0.5 or more) must fail.
_CEILINGS = {"loss": 0.25, "grad_norm": 0.3, "update": 0.9, "optimizer_state": 0.45, "buffer": 0.45}
_CONTROL_MARGIN = 3
_NEGLIGIBLE_GRADIENT = 1e-4  # of the model's typical gradient

Errors = dict[tuple[str, str], float]


def errors(outcome: Outcome, reference: Outcome) -> tuple[Errors, dict[str, float]]:
    """The relative errors, and for each update how much of its error storing the weights may cause."""
    found: Errors = {}
    rounding = {}
    for quantity, values, wanted in (
        ("loss", outcome.losses, reference.losses),
        ("grad_norm", outcome.grad_norms, reference.grad_norms),
    ):
        # A value that has fallen close to zero is judged against where it started.
        for step, (value, target) in enumerate(zip(values, wanted, strict=True), 1):
            found[quantity, f"step {step}"] = _ratio(abs(value - target), max(abs(target), 0.1 * abs(wanted[0])))
    sizes = {name: each.square().mean().sqrt().item() for name, each in reference.gradients.items() if each.numel()}
    floor = _NEGLIGIBLE_GRADIENT * sorted(sizes.values())[len(sizes) * 3 // 4] if sizes else 0.0
    for name, after in reference.after.items():
        if name not in outcome.after:
            found["update", name] = math.inf
        elif name in sizes:
            if 0 < sizes[name] < floor:  # zero in exact arithmetic, as for a key's bias, and Adam magnifies the noise
                continue
            found["update", name], rounding[name] = _update_error(name, outcome, reference, max(sizes[name], floor))
            own = outcome.state_norms.get(name, {})
            pairs = [(own.get(key, 0.0), norm) for key, norm in reference.state_norms.get(name, {}).items()]
            if pairs and outcome.after[name].dtype != torch.float16:  # squares of gradients underflow in fp16
                found["optimizer_state", name] = max(_ratio(abs(value - norm), norm) for value, norm in pairs)
        elif not outcome.repeated_batches or torch.equal(after, reference.before[name]):
            moved, wanted_move = (_wide(t.after[name]) - _wide(t.before[name]) for t in (outcome, reference))
            quantity = "buffer" if wanted_move.any() else "update"
            size = max(wanted_move.norm().item(), _wide(after).norm().item() if quantity == "buffer" else 0)
            found[quantity, name] = _ratio((moved - wanted_move).norm().item(), size)
    return found, rounding


def judge(
    found: Errors, rounding: dict[str, float], allowed: Tolerance, control: Errors | None, fixed: float | None
) -> list[Check]:
    """Worst first. `control` holds the errors of a plain loop that only rounds as this precision does."""
    noise: dict[str, list[float]] = {}
    for (quantity, _), error in (control or {}).items():
        noise.setdefault(quantity, []).append(error if math.isfinite(error) else 0.0)
    # One control run is one draw of the noise, so a check may also be as far off as the control's upper decile.
    typical = {quantity: sorted(values)[len(values) * 9 // 10] for quantity, values in noise.items()}
    checks = []
    for (quantity, name), error in found.items():
        seen = max(typical.get(quantity, 0.0), (control or {}).get((quantity, name), 0.0))
        tolerance = max(getattr(allowed, quantity), min(_CONTROL_MARGIN * seen, _CEILINGS[quantity]))
        tolerance += rounding.get(name, 0.0) if quantity == "update" else 0.0
        checks.append(Check(quantity, name, error, fixed or tolerance))
    return sorted(checks, key=lambda check: -check.error / check.tolerance)


def _update_error(name: str, outcome: Outcome, reference: Outcome, typical_gradient: float) -> tuple[float, float]:
    gradient = reference.gradients[name]
    # Adam moves an element whose first gradient is tiny by a full step, in a direction that rounding picks.
    weight = torch.where(gradient == 0, 1.0, (gradient / max(typical_gradient, 1e-30)).clamp(max=1))
    moved, wanted = ((_wide(t.after[name]) - _wide(t.before[name])) * weight for t in (outcome, reference))
    stored = outcome.after[name]
    # Each update is rounded to the dtype that the weight is stored in.
    moving = (_wide(stored) * weight * (wanted != 0)).norm().item()
    rounding = torch.finfo(stored.dtype).eps / 2 * len(outcome.losses) ** 0.5 * moving
    size = wanted.norm().item()
    return _ratio((moved - wanted).norm().item(), size), _ratio(rounding, size)


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()


def _ratio(difference: float, size: float) -> float:
    if difference == 0:
        return 0.0
    return difference / size if size and math.isfinite(difference / size) else math.inf
