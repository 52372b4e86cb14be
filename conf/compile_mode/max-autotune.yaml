# torch.compile with tuned matmuls and Inductor's own CUDA graphs.
name: max-autotune
scope: block  # or model
