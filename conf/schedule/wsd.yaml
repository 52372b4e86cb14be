kind: wsd  # warm up, hold, and fall linearly to zero
warmup: auto  # steps, or under 1 a share of them; auto is 5% for a pretrained model, and else 0
decay: 0.2  # the share of all steps over which it falls
