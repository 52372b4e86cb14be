# @package _global_
defaults:
  - override /data: synthetic

model:
  kind: encoder
  layers: 4
  width: 128
  heads: 4
  context: 1024
  vocab_size: null
  tokenizer: null
  classes: 4
  dropout: 0.0
  weights: null  # a checkpoint to take the weights from
  freeze: []  # names or patterns of the parameters that do not train
  lora: null  # a rank, or the arguments of peft.LoraConfig
  lr: 1.0e-3  # the default of optimizer.lr
