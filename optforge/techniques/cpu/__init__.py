"""Kernels and memory settings that serve only a CPU."""
