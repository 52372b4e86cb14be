"""The logit scale and the softcap that a model may apply between its vocabulary head and its loss."""

import math
from typing import NamedTuple

from torch import Tensor


class LogitTransform(NamedTuple):
    """Takes the head's output, the *product*, to the logits.

    The logits are `after * tanh(before * product)`, or just `before * product` if `after` is None. Gemma 2 caps its
    logits at 30, which is `LogitTransform(1 / 30, 30)`. A model that halves them has `LogitTransform(0.5)`.
    """

    before: float = 1.0
    after: float | None = None

    def of(self, product: Tensor) -> Tensor:
        """Returns the logits."""
        scaled = product if self.before == 1 else product * self.before
        if self.after is None:
            return scaled
        return scaled.tanh() * self.after

    def slope_at(self, logits: Tensor) -> Tensor | float:
        """Returns the derivative of the logits by the product. That of tanh is `1 - tanh^2`."""
        if self.after is None:
            return self.before
        return logits.square().mul_(-self.before / self.after).add_(self.before * self.after)

    def as_scale_and_softcap(self) -> tuple[float, float | None]:
        """Returns the numbers for which the logits are `softcap * tanh(scale * product / softcap)`."""
        if self.after is None:
            return self.before, None
        scale = self.before * self.after
        if math.isclose(scale, 1):  # It is 1 in Gemma but for rounding, and exactly 1 saves a pass over the logits.
            scale = 1.0
        return scale, abs(self.after)
