kind: tiny_gpt
layers: 4
width: 128
heads: 4
context: 1024
vocab_size: null  # null is the size of the tokenizer
tokenizer: null  # hub id or folder; null reads bytes
trust_remote_code: false  # true runs the Python files of that tokenizer, or of a checkpoint's model
dropout: 0.0
weights: null  # a checkpoint to take the weights from
freeze: []  # names or patterns of the parameters that do not train
lora: null  # a rank, or the arguments of peft.LoraConfig
lr: 2.0e-3  # the default of optimizer.lr
