"""Handles the flat weight buffer of an LSTM or a GRU.

cuDNN wants all weights of such a module in one buffer, and torch moves them there whenever they are replaced. That is
right for weights that stay put. It is wrong for weights that a back end gathers into buffers of its own.
"""

import warnings

from torch import nn


def flatten_rnn_weights(model: nn.Module) -> None:
    """Moves the weights into cuDNN's buffer. A module does not notice by itself that their `data` was replaced."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def keep_rnn_weights_in_place(model: nn.Module) -> None:
    """Stops torch from moving the weights, which would then miss every update. cuDNN copies them at each call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_in_place
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _leave_in_place() -> None:
    """Stands in for `flatten_parameters`. Unlike a lambda, it can be pickled with the module."""
