"""Weights the losses of micro-batches and ranks, so that they add up to the loss of one big batch.

- counts.py has the weighting itself. Read it first.
- normalizer.py finds each micro-batch's count: the stated one, or else an inferred one.
- builtin.py has the losses of the built-in jobs, which state their counts.
- infer/ reads a count from the autograd graph. It is imported only for a user's loss that states none, and nothing
  else in this folder depends on it.
"""
