# FlashAttention only.
name: flash
kernel: null  # hub id of a prebuilt kernel, for transformers models
