kind: sgd
lr: ${model.lr}
momentum: 0.0
weight_decay: 0.0  # not applied to biases and norms
