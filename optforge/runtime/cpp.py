"""Builds a file of C++ kernels for this CPU."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch

from optforge.errors import first_line

# The compiler's flags for each instruction set that torch reports. So ATEN_CPU_CAPABILITY limits these kernels too.
_INSTRUCTIONS = {"AVX2": ("-mavx2", "-mfma"), "AVX512": ("-mavx512f", "-mfma")}


@functools.cache
def build(source: Path) -> ctypes.CDLL | None:
    """Compiles `source` and loads it as a shared library, once in each process.

    It returns None on a CPU without AVX2, without a compiler, or, with a warning, if the build fails. A build takes
    only a second or two, so nothing is kept on the disk.
    """
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if not (instructions and compiler):
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = str(Path(folder, "kernels.so"))
            options = ("-std=c++17", "-O3", "-fopenmp", "-shared", "-fPIC", *instructions)
            subprocess.run([compiler, *options, source, "-o", library], check=True, capture_output=True, text=True)
            return ctypes.CDLL(library)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "").partition("\n")[0] or first_line(error)
        warnings.warn(f"{compiler} could not build {source.name}, so torch's kernels run: {cause}", stacklevel=2)
        return None
