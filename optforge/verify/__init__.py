"""Holds a recipe to the plain loop."""
