"""Dynamic loss scaling for fp16, with the rule and the constants of torch's GradScaler.

GradScaler itself cannot be used, since it cannot see the gradients that DeepSpeed holds.
"""

import torch

from optforge.runtime.devices import scalar

_INITIAL_SCALE = 2.0**16
_SMALLEST_SCALE = 2.0**-14
_GROWTH_INTERVAL = 2000


class LossScale:
    """The factor on the loss that keeps small fp16 gradients from vanishing.

    Attributes:
        value: The factor, on the host.
        tensor: The same on the device. It is changed in place, so that a CUDA graph follows it.
        good_steps: The steps since the factor last changed.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = _INITIAL_SCALE
        self.tensor = scalar(self.value, device)
        self.good_steps = 0

    def update(self, overflowed: bool) -> None:
        """Halves the factor after an overflow, and doubles it after many steps without one."""
        if overflowed:
            self.set(max(self.value / 2, _SMALLEST_SCALE), good_steps=0)
            return
        self.good_steps += 1
        if self.good_steps == _GROWTH_INTERVAL:
            self.set(self.value * 2, good_steps=0)

    def set(self, value: float, good_steps: int) -> None:
        """Sets the state, as when a checkpoint is loaded."""
        self.value = value
        self.good_steps = good_steps
        self.tensor.fill_(value)
