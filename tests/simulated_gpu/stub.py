"""Builds stub.cpp, loads it in place of NVIDIA's libraries, and calls the few functions that it has for Python."""

import ctypes
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_gpu.gpus import Gpu

CUDA_MAJOR = "13"  # the stub has this version's symbols and structures
SOURCE = Path(__file__).with_name("stub.cpp")

_library: ctypes.CDLL


class CannotSimulateError(RuntimeError):
    pass


def check_requirements() -> None:
    """Raises an error that says what this machine lacks. It does not import torch."""
    if sys.platform != "linux":
        raise CannotSimulateError("The simulated GPU runs only on Linux.")
    cuda = runpy.run_path(str(_folder_of("torch") / "version.py"))["cuda"]
    if cuda is None or cuda.partition(".")[0] != CUDA_MAJOR:
        found = f"built for CUDA {cuda}" if cuda else "not a CUDA build"
        raise CannotSimulateError(
            f"The simulated GPU runs torch's own CUDA code, but the installed torch is {found}. "
            f"Install a torch that is built for CUDA {CUDA_MAJOR}, as the default wheel for Linux is."
        )
    _folder_of("triton")
    if shutil.which("g++") is None:
        raise CannotSimulateError("The simulated GPU is built with g++, which is not on the PATH. Install it.")


def cache_folder() -> Path:
    """Where the built stub is kept, and what Inductor compiles for the simulated GPU."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "optforge-simulated-gpu"


def build() -> Path:
    """Returns the library, which is built once for each version of its source."""
    version = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    library = cache_folder() / f"stub-{version}" / "libcuda.so.1"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    cuda_headers = _folder_of("triton") / "backends/nvidia/include"
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{cuda_headers}", f"-Wl,-soname,{library.name}"]
    # Each process builds under a name of its own and then renames, so none can load half of another's file.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        draft = Path(scratch) / library.name
        compiler = subprocess.run(["g++", *options, SOURCE, "-o", draft], capture_output=True, text=True)
        if compiler.returncode:
            raise CannotSimulateError(f"g++ could not build {SOURCE}:\n{compiler.stderr}")
        draft.replace(library)
    return library


def load(gpu: Gpu, count: int) -> None:
    global _library
    path = build()
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    # The dynamic linker takes the first global definition of a symbol, so no LD_PRELOAD is needed.
    _library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    _library.stub_take_log.restype = ctypes.c_char_p
    _library.stub_configure(
        gpu.device_name.encode(),
        count,
        *gpu.capability,
        gpu.multiprocessors,
        gpu.threads_per_multiprocessor,
        gpu.shared_bytes_per_block,
        gpu.l2_bytes,
        ctypes.c_size_t(int(gpu.memory_gib * 2**30)),
    )


def is_loaded() -> bool:
    return "_library" in globals()


def device_count() -> int:
    return _library.stub_device_count()


def set_logging(is_on: bool) -> None:
    _library.stub_set_logging(is_on)


def note_kernel(name: str) -> None:
    _library.stub_note_kernel(name.encode())


def take_log() -> list[str]:
    """The launches, copies and waits since the last call."""
    return _library.stub_take_log().decode().splitlines()


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise CannotSimulateError(f"The simulated GPU needs {package}, which is not installed.")
    return Path(spec.origin).parent
