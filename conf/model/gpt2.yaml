# @package _global_
model:
  kind: gpt2
  name: openai-community/gpt2  # also gpt2-medium, gpt2-large, gpt2-xl, or a folder
  revision: null
  tokenizer: null
  dropout: 0.0
  weights: null  # a checkpoint to take the weights from
  freeze: []  # names or patterns of the parameters that do not train
  lora: null  # a rank, or the arguments of peft.LoraConfig
  lr: auto  # the default of optimizer.lr; auto is higher for LoRA than for all weights

steps: auto  # follows from the number of samples in your data
seq_len: auto  # the longest record, up to the model's context
eval_batches: auto  # a few during the training, and the whole set at its end
