kind: custom
_target_: null  # an optimizer class; further optimizer.* keys are its arguments
lr: ${model.lr}
weight_decay: null  # not applied to biases and norms
