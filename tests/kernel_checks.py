"""Lets a model of any size run on the simulated GPU with the kernels that it would have on a real one."""

import contextlib
from unittest import mock

from optforge.kernels.checked import FirstUseCheck
from optforge.techniques.unpad import obstacles
from tests.simulated_gpu import with_values, without_values


@contextlib.contextmanager
def values_only_for_kernel_checks():
    """With no values at all, every kernel would fail its check on first use, and its reference would run instead."""

    def given_values(check):
        def checked(*args):
            with with_values():
                return check(*args)

        return checked

    with (
        mock.patch.object(FirstUseCheck, "failure_on", given_values(FirstUseCheck.failure_on)),
        mock.patch.object(obstacles, "kernel_mismatch", given_values(obstacles.kernel_mismatch)),
        without_values(),
    ):
        yield
