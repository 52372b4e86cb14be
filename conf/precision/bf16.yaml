# bf16 arithmetic; weights, gradient sums and optimizer state in fp32.
name: bf16
