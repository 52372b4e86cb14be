"""Every Triton kernel builds for five generations of GPUs, as one kernel that spills no register."""

import importlib
import importlib.util
import json
import pkgutil
import sys

import pytest

import optforge.kernels
from optforge.kernels.checked import Kernel
from tests.helpers import command

ARCHITECTURES = (75, 80, 89, 90, 120)
SHARED_BYTES_OF_EVERY_GPU = 48 * 1024
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is only for Linux")


def all_kernels():
    names = [each.name for each in pkgutil.iter_modules(optforge.kernels.__path__) if "triton" not in each.name]
    modules = [importlib.import_module(f"optforge.kernels.{name}") for name in names]
    return {value.name for module in modules for value in vars(module).values() if isinstance(value, Kernel)}


@pytest.mark.parametrize("which", ["usual", pytest.param("further", marks=pytest.mark.thorough)])
def test_no_kernel_spills(tmp_path, which):
    program = sys.executable, "-m", "tests.kernels.build_kernels"
    done = command(tmp_path, which, *map(str, ARCHITECTURES), program=program, TRITON_INTERPRET="0")
    built = json.loads(done.output.splitlines()[-1])
    assert [each for each in built if each["spilled"] or each["shared"] > SHARED_BYTES_OF_EVERY_GPU] == []
    assert all(each["registers"] for each in built)
    if which == "usual":
        expected = {(name, sm) for name in all_kernels() for sm in ARCHITECTURES}
        assert {(each["kernel"], each["sm"]) for each in built} == expected
