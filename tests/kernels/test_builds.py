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
SHARED_BYTES_FROM_THE_A100_ON = 99 * 1024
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


@pytest.mark.parametrize("which", ["grouped", pytest.param("further_grouped", marks=pytest.mark.thorough)])
def test_the_grouped_matmuls_build_for_every_gpu_from_the_a100_on(tmp_path, which):
    architectures = (80, 89, 90, 100, 120)  # These are the A100, the L4 and RTX 4090, the H100, B200 and RTX 5090.
    program = sys.executable, "-m", "tests.kernels.build_kernels"
    done = command(tmp_path, which, *map(str, architectures), program=program, TRITON_INTERPRET="0")
    built = json.loads(done.output.splitlines()[-1])
    assert {each["sm"] for each in built} == set(architectures)
    assert [each for each in built if each["spilled"] or each["shared"] > SHARED_BYTES_FROM_THE_A100_ON] == []
