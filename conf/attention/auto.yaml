# Let torch choose the kernel.
name: auto
kernel: null  # hub id of a prebuilt kernel, for transformers models
