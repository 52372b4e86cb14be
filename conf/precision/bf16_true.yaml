# Weights, gradients and optimizer state in bf16.
name: bf16_true
