"""Keeps transformers from swapping a model's layers while a run has it.

If the `kernels` package is installed, a model from `from_pretrained` chooses its layers' code anew at each change
between `train()` and `eval()`. That sets `forward` on every norm and MLP, which would drop our fusions at the first
validation. On a GPU it also downloads kernels from the hub, in the middle of a training. So the model chooses once,
for training, and keeps that choice until the run ends.
"""

from optforge.techniques.huggingface import pretrained_parts, stop_choosing_hub_kernels, uses_hub_kernels
from optforge.techniques.patches import keeping_training_modes
from optforge.techniques.technique import Technique, Transformed


def _apply(target: Transformed) -> None:
    for part in pretrained_parts(target.model):
        if not uses_hub_kernels(part):
            continue
        if target.optimizer is not None:
            # This makes the model choose its kernels for training. Those for `eval()` may have no backward pass.
            with keeping_training_modes(part):
                part.train()
        stop_choosing_hub_kernels(part, target.patches)


HUB_KERNELS = Technique("fusion", _apply)
