"""The quantization group."""
