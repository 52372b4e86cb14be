# Plain matmuls and softmax.
name: math
kernel: null  # hub id of a prebuilt kernel, for transformers models
