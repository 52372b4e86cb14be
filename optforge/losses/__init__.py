"""Normalizes the losses of micro-batches, so that they add up to the loss of one big batch."""
