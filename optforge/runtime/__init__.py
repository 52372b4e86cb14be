"""Devices, process groups, clocks, memory readings and torch's private APIs."""
