kind: muon  # for the blocks' matrices; AdamW takes the rest
lr: ${model.lr}
momentum: 0.95
betas: [0.9, 0.95]
eps: null  # null is 1e-8, and 1e-4 under fp16_true, which cannot hold less
weight_decay: 0.01  # not applied to biases and norms
