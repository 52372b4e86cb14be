# LoRA on a file of chats, or of prompts with answers. It keeps the best weights, and stops when they no longer improve.
#
#   optforge --config-name finetune_lora data.path=chats.json
defaults:
  - config
  - override /model: hf
  - override /data: text
  - _self_

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: 16  # the rank of the adapters

early_stop:
  patience: 3  # evaluations in a row in which the validation loss does not improve

save:
  dir: lora
