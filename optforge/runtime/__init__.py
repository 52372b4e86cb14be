"""Devices, ranks, the launcher, clocks and memory readings."""
