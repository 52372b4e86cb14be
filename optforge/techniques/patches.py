"""Changes to a model that keep its class and its keys, and that can be taken back."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]  # takes the module first, like an unbound method


def forward_of(module: nn.Module, method: str = "forward") -> Forward:
    forward = getattr(module, method)
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__
    return lambda _, *args, **kwargs: forward(*args, **kwargs)


class Patches(ExitStack):
    """Closing it takes every change back."""

    def __init__(self) -> None:
        super().__init__()
        self.scopes: list[Callable[[], AbstractContextManager[Any]]] = []

    @contextmanager
    def in_scope(self) -> Iterator[None]:
        """The process-wide settings that hold while the model runs, forward or backward, and at no other time."""
        with ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope())
            yield

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def set_forward(self, module: nn.Module, forward: Forward, method: str = "forward") -> None:
        """A bound method, so that a deep copy of the module runs on the copy's weights."""
        previous = vars(module).get(method)
        if previous is None:
            self.callback(vars(module).pop, method, None)
        else:
            self.callback(setattr, module, method, previous)
        functools.update_wrapper(forward, forward_of(module, method), updated=())
        setattr(module, method, MethodType(forward, module))

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
