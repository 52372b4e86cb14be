kind: custom
_target_: null  # a class or function; further model.* keys are its arguments
head: auto  # causal or classification, to use the built-in data with it
loss: null  # dotted path of a loss function or criterion class
tokenizer: null
vocab_size: null
classes: null
weights: null  # a checkpoint to take the weights from
freeze: []  # names or patterns of the parameters that do not train
lora: null  # a rank, or the arguments of peft.LoraConfig
lr: 1.0e-3  # the default of optimizer.lr
