kind: hf
name: null  # hub id or folder
head: auto  # causal, seq2seq, masked, classification
pretrained: true  # false builds it from its config
revision: null
tokenizer: null
classes: null
config: {}  # changes to the config, as in +model.config.n_layer=2
meta: null  # true builds on the meta device and loads block by block; null does so under quantization
weights: null  # a checkpoint to take the weights from
freeze: []  # names or patterns of the parameters that do not train
lora: null  # a rank, or the arguments of peft.LoraConfig
lr: 5.0e-5  # the default of optimizer.lr
