# torch.compile with Inductor's own CUDA graphs.
name: reduce-overhead
scope: block  # or model
