kind: lstm
layers: 2
width: 128
vocab_size: null
tokenizer: null
dropout: 0.0
weights: null  # a checkpoint to take the weights from
freeze: []  # names or patterns of the parameters that do not train
lora: null  # a rank, or the arguments of peft.LoraConfig
lr: 5.0e-3  # the default of optimizer.lr
