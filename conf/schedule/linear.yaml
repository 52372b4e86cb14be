kind: linear
warmup: 0  # steps
