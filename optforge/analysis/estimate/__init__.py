"""Predicts the memory and the time of a training step without running it."""
