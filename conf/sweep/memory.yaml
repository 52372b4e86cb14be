# @package _global_
# What saves memory, and at what cost in speed?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: fp32,bf16
      checkpointing: none,selective,full
      micro_batch: null,1
