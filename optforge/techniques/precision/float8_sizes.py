"""Which linear layers multiply in float8. A run and an estimate both go by this rule."""

from optforge.errors import RecipeError
from optforge.recipe.options.precision import Precision

MULTIPLE = 16
"""The float8 kernels take only weights whose two sizes are multiples of this."""


def suits_float8(settings: Precision, outputs: int, inputs: int, on_gpu: bool) -> bool:
    """Whether the kernels take a weight of this shape, and it is large enough to earn back its casts."""
    is_aligned = outputs % MULTIPLE == 0 and inputs % MULTIPLE == 0
    return is_aligned and settings.gains_from_float8(outputs, inputs, on_gpu)


def no_layer_suits(model_name: str) -> RecipeError:
    """Returns the refusal for a model in which precision=fp8 would change nothing."""
    return RecipeError(
        f"No linear layer of {model_name} is large enough to gain from precision=fp8, with sizes "
        f"that divide by {MULTIPLE}. Use precision=bf16, or lower precision.min_width."
    )
