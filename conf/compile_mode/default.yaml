# torch.compile with Inductor.
name: default
scope: block  # or model
