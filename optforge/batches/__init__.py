"""Cuts batches into micro-batches, and says what a user can tell a run about them."""
