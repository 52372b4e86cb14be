"""Tensor parallelism: each rank holds a shard of each large weight. Start with styles.py."""
