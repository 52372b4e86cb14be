"""Keeps ranks in step, and their buffers equal."""
