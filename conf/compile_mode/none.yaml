# Eager PyTorch.
name: none
scope: block  # or model
