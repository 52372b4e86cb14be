# All weights of an 8B model, on a machine with eight GPUs of 80 GB. FSDP2 shards the weights and the optimizer's state.
#
#   optforge --config-name finetune_full data.path=chats.json
defaults:
  - config
  - override /model: hf
  - override /data: text
  - override /precision: bf16
  - override /sharding: full
  - override /checkpointing: full
  - _self_

model:
  name: Qwen/Qwen3-8B
  meta: true  # each rank loads only its shards

data:
  pack: true  # whole records fill rows of seq_len tokens

seq_len: 4096
batch_size: 16  # rows, over all ranks
epochs: 2

optimizer:
  lr: 1.0e-5

# If a rank fails, the ranks start again from the newest checkpoint.
max_restarts: 2
resume: auto
save:
  dir: full
  every: 200
