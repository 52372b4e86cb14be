# Run the model and the optimizer exactly as given.
name: none
optimizer: false
vocab_loss: false
activations: false
cpu_matmul: false
cpu_heap: false
cpu_embedding: false
unpad: false
experts: false
norm: false
rotary: false
gated_mlp: false
mixers: false
lora: false
