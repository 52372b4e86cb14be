# QLoRA of an 8B model on one GPU with 24 GB. The base is stored in 4 bits, and each block is recomputed for its backward pass.
#
#   optforge --config-name finetune_qlora data.path=chats.json
defaults:
  - config
  - override /model: hf
  - override /data: text
  - override /quantization: nf4
  - override /checkpointing: full
  - _self_

model:
  name: Qwen/Qwen3-8B
  lora: 16

# The same command goes on from the newest checkpoint after an interruption.
resume: auto
save:
  dir: qlora
  every: 100
