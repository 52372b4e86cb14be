kind: gpt2
name: openai-community/gpt2  # also gpt2-medium, gpt2-large, gpt2-xl, or a folder
revision: null
tokenizer: null
dropout: 0.0
weights: null  # a checkpoint to take the weights from
freeze: []  # names or patterns of the parameters that do not train
lora: null  # a rank, or the arguments of peft.LoraConfig
lr: 1.0e-4  # the default of optimizer.lr
