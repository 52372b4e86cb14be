# cuDNN attention only.
name: cudnn
kernel: null  # hub id of a prebuilt kernel, for transformers models
