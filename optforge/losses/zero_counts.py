"""Keeps a micro-batch with nothing to learn from making the gradients NaN, where the user has stated its count.

Take `(errors * mask).sum() / mask.sum()` with a mask that is all zero. Its weight is zero, but its backward pass
computes 0 / 0, and that NaN would reach every weight. So where a count is zero, a hook replaces what is not finite in
the gradient with zero, and follows the gradient down through the loss's last few operations.

This knows nothing of what those operations are, and uses only the documented `Node.register_hook`, `next_functions`
and `metadata`. A count that the host knows to be positive needs no hook, and that is nearly every micro-batch. Neither
does a loss that states its own count (see `states_count`), since it promises finite gradients.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from optforge.batches.counts import Count

# How many operations on whole tensors the hook follows beneath the scalar ones. `(errors * weights).sum()`, with
# weights of 0 / 0, needs two.
_TENSOR_LEVELS = 4
# A count on the GPU may be zero in any micro-batch, so all of them pay for the hook. It then leaves alone gradients of
# more elements than this, such as those of the logits, which it would have to copy.
_MOST_ELEMENTS = 2**22

_Gradients = tuple[Tensor | None, ...]


def guard_zero_count(loss: Tensor, count: Count) -> None:
    """Makes the gradients of `loss` finite if `count` is zero. Call it before the backward pass."""
    may_be_zero = isinstance(count, Tensor) or count == 0
    if may_be_zero and loss.grad_fn is not None:
        _Guard(count).attach(loss.grad_fn, _TENSOR_LEVELS)


class _Guard:
    """The hooks for one count. It holds no node, so it keeps no graph alive."""

    def __init__(self, count: Count) -> None:
        self.count = count

    def attach(self, node: Node, levels: int) -> None:
        """Hooks `node`. When that has run, the hook attaches the next ones, since it then knows their sizes."""
        children = [child for child, _ in node.next_functions]
        is_weight = not children  # A weight's node outlives the step, and would keep its hook.
        metadata: dict[object, bool] = node.metadata  # type: ignore[assignment]
        if is_weight or self in metadata:
            return
        metadata[self] = True
        node.register_hook(functools.partial(self._after_node, children, levels))

    def _after_node(self, children: Sequence[Node | None], levels: int, gradients: _Gradients, _: object) -> _Gradients:
        cleaned = list(gradients)
        for index, (child, gradient) in enumerate(zip(children, gradients, strict=True)):
            if child is None or gradient is None or not self._can_clean(gradient):
                continue
            cleaned[index] = self._clean(gradient)
            levels_left = levels if gradient.numel() == 1 else levels - 1
            if levels_left:
                self.attach(child, levels_left)
        return tuple(cleaned)

    def _can_clean(self, gradient: Tensor) -> bool:
        is_too_costly = isinstance(self.count, Tensor) and gradient.numel() > _MOST_ELEMENTS
        return gradient.layout == torch.strided and not is_too_costly

    def _clean(self, gradient: Tensor) -> Tensor:
        """Finite values stay, because another term of the loss may pass through the same operation."""
        finite = gradient.nan_to_num(0.0, 0.0, 0.0)
        if isinstance(self.count, Tensor):
            return torch.where(self.count != 0, gradient, finite)
        return finite
