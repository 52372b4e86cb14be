"""The speed-ups that keep the maths."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.recipe.recipe import Recipe
from optforge.runtime import private
from optforge.transforms.cpu_heap import keep_freed_memory
from optforge.transforms.cpu_matmul import speed_up_cpu_matmuls, use_training_kernels
from optforge.transforms.patches import Patches
from optforge.transforms.precision import Dtypes
from optforge.transforms.vocab_loss import VocabularyLoss, find_vocabulary_head

_LARGE_TABLE = 2**20  # elements
_LARGE_MODEL = 2**24  # parameters; a smaller one may never earn back the two seconds of building kernels


@dataclass
class Fusions:
    names: list[str] = field(default_factory=list)
    vocabulary_loss: VocabularyLoss | None = None

    def note(self, name: str) -> None:
        if name not in self.names:
            self.names.append(name)


def fuse_model(model: nn.Module, recipe: Recipe, dtypes: Dtypes, patches: Patches) -> Fusions:
    fusions, switches = Fusions(), recipe.fusion
    if switches.cpu_matmul and dtypes.device.type == "cpu":
        fusions.names += speed_up_cpu_matmuls(dtypes.compute, patches)
        weights = list(model.parameters())
        if sum(map(Tensor.numel, weights)) >= _LARGE_MODEL and any(weight.requires_grad for weight in weights):
            use_training_kernels(patches, lambda: fusions.note("cpu_kernels"))
    if switches.cpu_heap and dtypes.device.type == "cpu" and keep_freed_memory(patches):
        fusions.note("cpu_heap")
    if switches.cpu_embedding and dtypes.device.type == "cpu":
        for module in model.modules():
            if _is_large_plain_embedding(module):
                patches.set_forward(module, _embedding_adding_rows)
                fusions.note("cpu_embedding")
    if switches.activations:
        for module in model.modules():
            # transformers spells this GELU out in eight operators, each of which keeps an activation.
            if (type(module).__module__, type(module).__name__) == ("transformers.activations", "NewGELUActivation"):
                patches.set_forward(module, lambda _, input: _tanh_gelu(input))
                fusions.note("activations")
    if switches.vocab_loss and (head := find_vocabulary_head(model)) is not None:
        compiled = recipe.compile_mode.name != "none"
        fusions.vocabulary_loss = VocabularyLoss(head, compiled, patches, lambda: fusions.note("vocab_loss"))
    return fusions


def _is_large_plain_embedding(module: nn.Module) -> bool:
    if type(module) is not nn.Embedding or "forward" in vars(module):
        return False
    return module.weight.numel() >= _LARGE_TABLE and not (module.sparse or module.max_norm or module.scale_grad_by_freq)


def _embedding_adding_rows(module: nn.Embedding, input: Tensor) -> Tensor:
    """Once the table has a gradient, a further micro-batch adds its rows to that, and makes no second whole one."""
    weight = module.weight
    adds = not torch.compiler.is_compiling() and weight.is_leaf and type(weight.grad) is Tensor
    return F.embedding(input, weight, module.padding_idx, sparse=adds and not private.gradient_hooks(weight))


def _tanh_gelu(inputs: Tensor) -> Tensor:
    return F.gelu(inputs, approximate="tanh")


def fuse_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, captured: bool, dtensors: bool) -> bool:
    """Switch torch's Adam, AdamW or SGD to its fused kernel. Returns whether the optimizer is fused."""
    groups = optimizer.param_groups
    kind = type(optimizer)
    # Fused SGD fails if one parameter gets its first gradient after the others have momentum, and on DTensors.
    safe_sgd = kind is torch.optim.SGD and not dtensors and (captured or not any(group["momentum"] for group in groups))
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    if (
        not (safe_sgd or kind in (torch.optim.Adam, torch.optim.AdamW))
        or any(group.get("differentiable") for group in groups)
        or any(getattr(module, "sparse", False) is True for module in model.modules())
        or not all(weight.is_floating_point() for weight in weights)
        or (safe_sgd and any(weight.is_cpu and weight.dtype.itemsize < 4 for weight in weights))
    ):
        return False
    for settings in (optimizer.defaults, *groups):
        settings.update(fused=True, foreach=None)
    move_step_counts(optimizer)
    return True


def move_step_counts(optimizer: torch.optim.Optimizer) -> None:
    """Fused and capturable optimizers count their steps on the device."""
    for weight, state in optimizer.state.items():
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(weight.device, torch.float32)
