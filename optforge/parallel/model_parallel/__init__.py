"""Applies tensor and context parallelism to a model together, once a parity check has shown that they fit it.

The ranks of both kinds are the *model-parallel ranks*: they get the same samples, and compute each of them together.
This folder builds on parallel/tensor/ and parallel/context/, and both of those on parallel/sequence/.
"""
