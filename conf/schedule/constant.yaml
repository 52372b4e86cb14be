kind: constant
warmup: 0  # steps
