# Memory-efficient attention only.
name: efficient
kernel: null  # hub id of a prebuilt kernel, for transformers models
