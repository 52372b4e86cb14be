"""Searches the recipes."""
