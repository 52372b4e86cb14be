"""Predicts a step's memory and time from its trace."""
