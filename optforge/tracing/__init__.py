"""Runs a model without weights, and says what its operators cost."""
