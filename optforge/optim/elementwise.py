"""Tells which optimizers, and which entries of their state, treat each element of a weight on its own."""

from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from optforge.optim.adamw_8bit import AdamW8bit

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adagrad,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adadelta,
    optim.ASGD,
    optim.Rprop,
    AdamW8bit,
)

COUNTERS = ("step", "mu_product", "eta", "mu")
"""The entries of torch's optimizers' state that are one number for a weight of any size."""


def is_per_element(weight: Tensor, key: str, value: Any) -> bool:
    """Whether the entry `key` of an optimizer's state has a value for each element of `weight`."""
    # The counters are excluded by name, since they have the shape of a weight that is a scalar.
    return isinstance(value, Tensor) and not value.is_sparse and value.shape == weight.shape and key not in COUNTERS


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to update a shard of a weight exactly as it would update the full weight."""
    return type(optimizer) in _ELEMENTWISE
