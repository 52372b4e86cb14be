"""Keeps transformers from swapping a model's layers while a run has it.

If the `kernels` package is installed, a model from `from_pretrained` chooses its layers' code anew at each change
between `train()` and `eval()`. That sets `forward` on every norm and MLP, which would drop our fusions at the first
validation. On a GPU it also downloads kernels from the hub, in the middle of a training. So the model chooses once,
for training, and keeps that choice until the run ends.
"""

from optforge.runtime import private
from optforge.techniques.huggingface import pretrained_parts
from optforge.techniques.technique import Technique, Transformed


def _apply(target: Transformed) -> None:
    for part in pretrained_parts(target.model):
        if not getattr(part, "use_kernels", False):
            continue
        if target.optimizer is not None:
            # The kernels for `eval()` may have no backward pass.
            modes = {module: module.training for module in part.modules()}
            part.train()
            for module, is_training in modes.items():
                module.training = is_training
        target.patches.set_attribute(part, private.CHOOSES_HUB_KERNELS, False)


HUB_KERNELS = Technique("fusion", _apply)
