kind: cosine
warmup: 0  # steps
