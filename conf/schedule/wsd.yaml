kind: wsd  # warm up, hold, and fall linearly to zero
warmup: 0  # steps
decay: 0.2  # the share of all steps over which it falls
