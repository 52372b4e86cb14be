"""The quantization group: frozen linear layers whose weights are stored in nf4 or int8."""
