# @package _global_
# A search for the best `objective`, in fewer jobs than the whole grid.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: ${optforge.direction:${objective}}
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: ${seed}
      n_startup_trials: 6
    params:
      precision: fp32,bf16
      compile_mode: none,default
      checkpointing: none,selective,full
      micro_batch: 2,4,8,16
