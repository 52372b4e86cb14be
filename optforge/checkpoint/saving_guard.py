"""Keeps a rank's part of the weights from being saved, copied or loaded as if it were the model.

`save_pretrained` is refused, and so is pickling a state dict, which is what `torch.save` does. FSDP2's state dict
stays readable, since its DTensors know that they are parts, and torch's own checkpointing takes them. The plain
tensors of ZeRO-3 and of a pipeline do not know, so there `state_dict` itself is refused.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.placement import ON_ANOTHER_STAGE
from optforge.techniques.patches import Patches


class SavingGuard:
    """Refuses to save a model, during its run and after it.

    Attributes:
        refuses_reading: Whether `state_dict` itself is refused, and not only pickling its result.
    """

    def __init__(self, refuses_reading: bool) -> None:
        self.refuses_reading = refuses_reading

    def protect(self, model: nn.Module) -> None:
        """Guards the model and each of its modules."""

        def hook(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
            for name, _weight in module.named_parameters(recurse=False):
                value = state.get(prefix + name)
                if value is None or isinstance(value, nn.Parameter):  # optforge's own calls pass keep_vars.
                    continue
                if self.refuses_reading:
                    _refuse_saving()
                vars(value)["__reduce_ex__"] = _refuse_saving

        for module in model.modules():
            if list(module.parameters(recurse=False)):
                module.register_state_dict_post_hook(hook)
            if hasattr(type(module), "save_pretrained"):
                vars(module)["save_pretrained"] = _refuse_saving


def refuse_copies(model: nn.Module, until_closed: Patches | None) -> None:
    """Refuses `copy.deepcopy` of each module with weights, until those patches are closed, or with None for good."""
    for module in model.modules():
        has_weights = next(module.parameters(), None) is not None
        if has_weights:
            vars(module)["__deepcopy__"] = _refuse_copy
            if until_closed is not None:
                until_closed.callback(vars(module).pop, "__deepcopy__")


def refuse_loading_full_weights(model: nn.Module) -> None:
    """Refuses `model.load_state_dict` for any weight of which this rank holds only a part."""
    model.register_load_state_dict_pre_hook(_check_values_are_parts)


def _check_values_are_parts(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for name, weight in model.named_parameters():
        value = state.get(prefix + name)
        if not isinstance(value, Tensor):
            continue
        only_one_is_dtensor = hasattr(weight, "device_mesh") != hasattr(value, "device_mesh")
        if only_one_is_dtensor or value.shape != weight.shape or hasattr(weight, ON_ANOTHER_STAGE):
            raise RecipeError(f"This rank holds only a part of {name}. Use run.load_state_dict.")


def _refuse_copy(_memo: Any) -> NoReturn:
    raise RecipeError(
        "A copy of this model would not have its whole weights. Copy it before apply_recipe, or copy `whole` in "
        "`with run.gathered() as whole`. The same goes for AveragedModel."
    )


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise RecipeError(
        "This rank holds only a part of the model's weights. Save run.state_dict(), or call save_pretrained on `whole` "
        "in `with run.gathered() as whole`. Either needs every rank, before the run is closed. A trainer has its own "
        "way to save."
    )
