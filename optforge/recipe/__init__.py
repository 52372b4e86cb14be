"""Typed settings and their loading from Hydra. Nothing here imports torch."""
