kind: constant
warmup: auto  # steps, or under 1 a share of them; auto is 5% for a pretrained model, and else 0
