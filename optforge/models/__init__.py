"""Ordinary modules that know nothing of recipes."""
