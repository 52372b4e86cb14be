"""Holds a GPU kernel against its plain reference before it is trusted, and makes the pair one torch operator.

A kernel is built on the user's machine, for a GPU and a driver that we may never have seen. So the first time that it
is called on a device, it runs on a small example, and the CPU runs the reference on the same example. If the kernel
does not build, or the two differ, the run says so and the reference runs from then on.

A *variant* is whatever a kernel is built anew for, such as its dtypes and the width of its rows. Each is checked once.

As an operator, a kernel is one event in the estimator's trace, with the inputs and outputs that it really has.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from optforge.errors import first_line
from optforge.kernels.private import outside_the_step
from optforge.runtime.devices import runs_as_gpu
from optforge.runtime.trees import map_tensors, tensors_in

NAMESPACE = "optforge_fused"
_SHARE_OF_EQUAL_INTEGERS = 0.98  # A GPU's logarithm may round a rare code the other way.

Variant = tuple[Hashable, ...]

_failures: dict[torch.device, dict[str, str]] = {}


def failed_kernels(device: torch.device) -> dict[str, str]:
    """Returns the name of each kernel that has failed its check on this device, with what went wrong."""
    return dict(_failures.get(device, {}))


class FirstUseCheck:
    """Compares a fast function with its reference, once for each device and variant.

    Args:
        name: The kernel's name in messages.
        fast: The function that runs on a GPU.
        reference: The plain function, which takes the same arguments and runs on any device.
        example: `example(*variant)` returns small arguments on the CPU, drawn from torch's random state.
    """

    def __init__(
        self, name: str, fast: Callable[..., Any], reference: Callable[..., Any], example: Callable[..., Sequence[Any]]
    ) -> None:
        self.name = name
        self.fast = fast
        self.reference = reference
        self.example = example
        self._passed: dict[tuple[torch.device, Variant], bool] = {}

    def passes(self, device: torch.device, variant: Variant) -> bool:
        """Whether `fast` may be used. The first call runs the check, and warns if it fails."""
        known = self._passed.get((device, variant))
        if known is not None:
            return known
        if torch.cuda.is_current_stream_capturing():  # The check has to wait for the GPU, which a capture forbids.
            return False
        failure = self.failure_on(device, variant)
        self._passed[device, variant] = failure is None
        if failure is not None:
            _failures.setdefault(device, {})[self.name] = failure
            warnings.warn(f"The {self.name} kernel {failure}. Its slower plain version runs instead.", stacklevel=2)
        return failure is None

    def failure_on(self, device: torch.device, variant: Variant) -> str | None:
        """Runs the check, and returns what went wrong, if anything did.

        The arguments are compared too, since a kernel may work in place, and must leave the others alone.
        """
        with outside_the_step():
            torch.default_generator.manual_seed(0)
            on_host = tuple(self.example(*variant))
            on_device = map_tensors(lambda tensor: tensor.to(device, copy=True), on_host)
            expected = self.reference(*on_host)
            try:
                found = self.fast(*on_device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton, its compilers and the driver each have errors of their own.
                return f"does not build or run on {device} ({type(error).__name__}: {first_line(error)[:160]})"
            if _all_agree(tensors_in((expected, on_host)), tensors_in((found, on_device))):
                return None
            return f"gives other results than its reference on {device}"


class Kernel(FirstUseCheck):
    """A checked kernel and its reference as one torch operator, which is called as the reference is.

    Args:
        name: The name of the operator, and of the kernel in messages.
        fast: The function that runs on a GPU.
        reference: The plain function. Its annotations give the operator's schema.
        variant: It takes the same arguments, and returns the variant that they need.
        example: `example(*variant)` returns small arguments on the CPU.
        like: It takes the same arguments, and returns empty results. Only a kernel that returns any needs it.
        writes: The names of the arguments that the kernel changes in place.
    """

    def __init__(
        self,
        name: str,
        *,
        fast: Callable[..., Any],
        reference: Callable[..., Any],
        variant: Callable[..., Variant],
        example: Callable[..., Sequence[Any]],
        like: Callable[..., Any] | None = None,
        writes: tuple[str, ...] = (),
    ) -> None:
        super().__init__(name, fast, reference, example)
        self.variant = variant
        self.operator = torch.library.custom_op(f"{NAMESPACE}::{name}", reference, mutates_args=writes)
        self.operator.register_kernel("cuda", self._on_gpu)
        if like is not None:
            self.operator.register_fake(like)

    def __call__(self, *args: Any) -> Any:
        if runs_as_gpu(_first_tensor(args)):
            return self.operator(*args)
        return self.reference(*args)

    def _on_gpu(self, *args: Any) -> Any:
        device = _first_tensor(args).device
        if not self.passes(device, self.variant(*args)):
            return self.reference(*args)
        with torch.cuda.device(device):  # Triton launches on the current device.
            return self.fast(*args)


def _first_tensor(args: tuple[Any, ...]) -> Tensor:
    """Returns a kernel's first argument, or the first of that if it is a list."""
    first = args[0]
    return first if isinstance(first, Tensor) else first[0]


def _all_agree(expected: list[Tensor], found: list[Tensor]) -> bool:
    """Whether all agree within the tolerance of the narrowest float, from which wider results may be computed."""
    if [(each.shape, each.dtype) for each in expected] != [(each.shape, each.dtype) for each in found]:
        return False
    tolerance = max(_tolerance(each.dtype) for each in expected)
    return all(_agree(one, other.cpu(), tolerance) for one, other in zip(expected, found, strict=True))


@functools.cache
def _tolerance(dtype: torch.dtype) -> float:
    """Allows a few roundings, and at least 1e-4, since a GPU's exponential and root are less exact than fp32."""
    if not dtype.is_floating_point:
        return 0
    return max(4 * torch.finfo(dtype).eps, 1e-4)


def _agree(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    if not expected.numel():
        return True
    if not expected.is_floating_point():
        return (expected == found).float().mean().item() >= _SHARE_OF_EQUAL_INTEGERS
    typical = expected.float().nan_to_num(0, 0, 0).square().mean().sqrt().item()
    return torch.allclose(found.float(), expected.float(), rtol=tolerance, atol=tolerance * typical)
