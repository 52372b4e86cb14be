# Weights, gradients and optimizer state in bf16.
name: bf16_true
rounding: nearest  # stochastic keeps updates that are too small for bf16, on average
