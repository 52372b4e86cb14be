# @package _global_
# Which precision is fastest, and what does it do to the loss?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: fp32,tf32,bf16,fp16,bf16_true
