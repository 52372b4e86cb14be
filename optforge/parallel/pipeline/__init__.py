"""Pipeline parallelism on torch.distributed.pipelining.

The model is not rewritten. Every stage runs its forward method on the batch, and so works out masks and positions for
itself. A layer of an earlier stage returns what that stage sent, and the pass ends after the stage's last layer.
"""
