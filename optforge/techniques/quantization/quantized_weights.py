"""The names of kernels/quantize.py, for the modules that still import them from here."""

from optforge.kernels.formats import BLOCK
from optforge.kernels.quantize import QuantizedLayout, torchao_quantization

__all__ = ["BLOCK", "QuantizedLayout", "torchao_quantization"]
