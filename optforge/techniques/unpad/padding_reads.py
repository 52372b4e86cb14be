"""Finds out whether an unknown loss reads the outputs at the padding, by watching its gradient.

After unpadding, the outputs at the padding are not the model's. That is harmless only if the loss ignores them, and a
user's loss may not: `logits.square().mean()` reads them all. So the first micro-batch runs with its padding. If the
gradient that comes back to the decoder is zero at every pad, later ones are unpadded.
"""

import functools
from typing import Any

from torch import Tensor

from optforge.runtime.trees import tensors_in
from optforge.techniques.unpad.rows import Form, Padded


class PaddingReads:
    """Remembers for each form of padding whether the loss's gradient has reached it."""

    def __init__(self) -> None:
        self._by_form: dict[Form, bool] = {}

    def loss_reads(self, form: Form) -> bool | None:
        """Returns whether the loss reads padding of this `form`, or None if no backward pass has shown it yet."""
        return self._by_form.get(form)

    def watch(self, rows: Padded, output: Any) -> bool:
        """Hooks the gradients of the decoder's `output` on a padded batch. Returns false if none of it has one."""
        differentiable = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not rows.computed.all():  # Otherwise this batch has no position that could show anything.
            for tensor in differentiable:
                is_by_token = tensor.shape[:2] == rows.real.shape or tensor.shape[:1] == (rows.real.size,)
                if is_by_token:
                    tensor.register_hook(functools.partial(self._on_gradient, rows))
        return bool(differentiable)

    def _on_gradient(self, rows: Padded, gradient: Tensor | None) -> None:
        # A gradient that has overflowed in fp16, or that is zero everywhere, shows nothing.
        if gradient is None or not gradient.isfinite().all() or not gradient.any():
            return
        reached = gradient.reshape(*rows.real.shape, -1).ne(0).any(-1).cpu().numpy()
        reads_padding = bool((reached & ~rows.computed).any())
        self._by_form[rows.form] = self._by_form.get(rows.form, False) or reads_padding
