"""Sharding of activations along the sequence, on which both tensor and context parallelism build."""
