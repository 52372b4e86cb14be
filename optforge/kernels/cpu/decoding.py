"""Linear layers for decoding one fp32 sequence on a CPU.

MKL and oneDNN read a weight as one stream, which leaves a third of a core's bandwidth unused. The kernel in
decoding.cpp reads eight at once, and needs no prepacked copy.
"""

import ctypes
import functools
from ctypes import c_float, c_int, c_long, c_void_p
from pathlib import Path

from optforge.runtime import cpp


@functools.cache
def decoding_kernels() -> ctypes.CDLL | None:
    """Builds decoding.cpp. Returns None without a compiler, or on a CPU that it does not serve."""
    library = cpp.build(Path(__file__).with_suffix(".cpp"))
    if library is None:
        return None
    library.linear_of_row.argtypes = [c_void_p, c_void_p, c_void_p, c_void_p, c_long, c_long, c_int]
    library.gpt_blocks.argtypes = [c_void_p, c_void_p, c_long, c_long, c_long, c_long, c_long, c_float, c_int]
    return library
