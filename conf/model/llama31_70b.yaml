# @package _global_
defaults:
  - override /data: synthetic

model:
  kind: preset
  name: llama31_70b
  tokenizer: null
  config: {}
  weights: null  # a checkpoint to take the weights from
  freeze: []  # names or patterns of the parameters that do not train
  lora: null  # a rank, or the arguments of peft.LoraConfig
  lr: 1.0e-4  # the default of optimizer.lr
