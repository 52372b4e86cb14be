"""Infers the count of a loss that states none."""
