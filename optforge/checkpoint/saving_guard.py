"""Keeps a rank's part of the weights from being saved as if it were the model, during a run and after it.

`save_pretrained` is refused, and so is pickling a state dict, which is what `torch.save` does. FSDP2's state dict
stays readable, since its DTensors know that they are parts, and torch's own checkpointing takes them. The plain
tensors of ZeRO-3 and of a pipeline do not know, so there `state_dict` itself is refused.
"""

from typing import Any, NoReturn

from torch import nn

from optforge.errors import RecipeError


class SavingGuard:
    def __init__(self, refuses_reading: bool) -> None:
        self.refuses_reading = refuses_reading

    def protect(self, model: nn.Module) -> None:
        def hook(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
            for name, _weight in module.named_parameters(recurse=False):
                value = state.get(prefix + name)
                if value is None or isinstance(value, nn.Parameter):  # optforge's own calls pass keep_vars
                    continue
                if self.refuses_reading:
                    _refuse()
                vars(value)["__reduce_ex__"] = _refuse

        for module in model.modules():
            if list(module.parameters(recurse=False)):
                module.register_state_dict_post_hook(hook)
            if hasattr(type(module), "save_pretrained"):
                vars(module)["save_pretrained"] = _refuse


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RecipeError(
        "This rank holds only a part of the model's weights. Save run.state_dict(), or call save_pretrained on `whole` "
        "in `with run.gathered() as whole`. Either needs every rank, before the run is closed. A trainer has its own "
        "way to save."
    )
