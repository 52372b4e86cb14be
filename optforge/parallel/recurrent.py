"""cuDNN wants the weights of an LSTM or GRU in one buffer, and torch moves them there whenever they are replaced."""

import warnings

from torch import nn


def flatten(model: nn.Module) -> None:
    """For weights that stay whole. Placing them by their data does not tell the module that they have moved."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def keep_unflattened(model: nn.Module) -> None:
    """For weights that a back end writes to. Once moved they would never change again; cuDNN copies them instead."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_in_place
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _leave_in_place() -> None:
    pass
