# fp16 arithmetic with dynamic loss scaling; weights, gradient sums and optimizer state in fp32.
name: fp16
