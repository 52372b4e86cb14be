"""Tensor parallelism: each rank holds a part of each weight."""
