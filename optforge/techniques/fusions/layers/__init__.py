"""Finds the layers of a model that compute what one of our kernels computes, and sends them to that kernel."""
