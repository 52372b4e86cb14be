"""Lets a model of any size run on the simulated GPU with the kernels that it would have on a real one."""

import contextlib
from unittest import mock

from optforge.kernels.checked import FirstUseCheck
from tests.simulated_gpu import with_values, without_values


@contextlib.contextmanager
def values_only_for_kernel_checks():
    """With no values at all, every kernel would fail its check on first use, and its reference would run instead."""
    failure_on = FirstUseCheck.failure_on

    def checked_with_values(check, device, variant):
        with with_values():
            return failure_on(check, device, variant)

    with mock.patch.object(FirstUseCheck, "failure_on", checked_with_values), without_values():
        yield
