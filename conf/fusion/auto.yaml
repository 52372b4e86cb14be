# Every speed-up that keeps the maths.
name: auto
optimizer: true
vocab_loss: true
activations: true
cpu_matmul: true
cpu_heap: true
cpu_embedding: true
unpad: true
experts: true
norm: true
rotary: true
gated_mlp: true
mixers: true
lora: true
