"""Kernels for a CPU, written in C++."""
