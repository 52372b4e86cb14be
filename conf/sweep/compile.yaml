# @package _global_
# Do compiling and CUDA graphs pay?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      compile_mode: none,default,reduce-overhead,max-autotune
      cuda_graphs: none,step
