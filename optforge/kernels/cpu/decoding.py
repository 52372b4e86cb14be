"""Linear layers for decoding one fp32 sequence on a CPU.

MKL and oneDNN read a weight as one stream, which leaves a third of a core's bandwidth unused. The kernel in
cpu_decoding.cpp reads eight at once, and needs no packed copy.
"""

import ctypes
import functools
from ctypes import c_float, c_int, c_long, c_void_p
from pathlib import Path

from optforge.runtime import cpp


@functools.cache
def decoding_kernels() -> ctypes.CDLL | None:
    if library := cpp.build(Path(__file__).with_suffix(".cpp")):
        library.linear_of_row.argtypes = [*[c_void_p] * 4, c_long, c_long, c_int]
        library.gpt_blocks.argtypes = [*[c_void_p] * 2, *[c_long] * 5, c_float, c_int]
    return library
