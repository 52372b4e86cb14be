# @package _global_
# Which back end?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sharding: none,ddp,grad_op,full,hybrid,zero1,zero2,zero3
