"""Ordinary datasets that know nothing of recipes."""
