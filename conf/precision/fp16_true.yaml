# Weights, gradients and optimizer state in fp16, with no loss scaling.
name: fp16_true
