"""Second derivatives for a fused function, whose own backward kernel has none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def differentiable_gradients(
    plain: Callable[..., Any], operands: Sequence[Tensor | None], upstream: Any
) -> list[Tensor | None]:
    """Returns the gradient of each operand, or None, for a backward pass with `create_graph`.

    It runs `plain(*operands)` again, and lets autograd differentiate that. `upstream` is the gradient of its result.
    """
    # A view stands for this one use of an operand, should the function get the same tensor twice.
    views = [None if operand is None else operand.view_as(operand) for operand in operands]
    wanted = [view for view in views if view is not None and view.requires_grad]
    found = torch.autograd.grad(plain(*views), wanted, upstream, create_graph=True, allow_unused=True)
    by_view = {id(view): gradient for view, gradient in zip(wanted, found, strict=True)}
    return [by_view.get(id(view)) for view in views]
