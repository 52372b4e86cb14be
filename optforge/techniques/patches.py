"""Changes to a model that keep its class and its state-dict keys, and that can be taken back.

A technique never wraps a module in another module. It replaces the `forward` of the one instance, and usually calls the
previous one from the new one, so a later patch lies around an earlier one:

    inner = forward_of(layer)

    def forward(module, x):
        return inner(module, x.float())

    patches.set_forward(layer, forward)
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]
"""A forward method that is not bound: it takes the module as its first argument."""


def forward_of(module: nn.Module, method: str = "forward") -> Forward:
    """Returns the module's present forward method, patched or not, as a function that takes the module first."""
    forward = getattr(module, method)
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__
    # Other code has set a callable that does not take the module.
    return lambda _, *args, **kwargs: forward(*args, **kwargs)


class Patches(ExitStack):
    """The changes that were made to one model. Closing it takes them back, the last one first.

    Attributes:
        scopes: Functions that each return a context manager for a process-wide setting, such as TF32. They are
            entered only while the model runs, forward or backward, so that no other model in the process is affected.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scopes: list[Callable[[], AbstractContextManager[Any]]] = []

    @contextmanager
    def in_scope(self) -> Iterator[None]:
        """Enters all the `scopes`, in the order in which they were added."""
        with ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope())
            yield

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Takes every change back if the body raises, and otherwise keeps them."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def set_forward(self, module: nn.Module, forward: Forward, method: str = "forward") -> None:
        """Replaces a method of this one module. The new one keeps the name and the signature of the previous one.

        It is set as a bound method, so a deep copy of the module runs it on the copy's weights.
        """
        previous = vars(module).get(method)
        if previous is None:
            self.callback(vars(module).pop, method, None)
        else:
            self.callback(setattr, module, method, previous)
        functools.update_wrapper(forward, forward_of(module, method), updated=())
        setattr(module, method, MethodType(forward, module))

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        """Replaces an attribute that `owner` already has."""
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


@contextmanager
def keeping_training_modes(model: nn.Module) -> Iterator[None]:
    """Gives each module its own `training` flag back, after a body that calls `train()` or `eval()`."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
