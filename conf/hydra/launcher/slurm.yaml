# With -m hydra/launcher=slurm, each job is one SLURM job.
# One task starts a rank for each GPU of its node. For several nodes, set tasks_per_node to gpus_per_node.
defaults:
  - submitit_slurm

nodes: 1
tasks_per_node: 1
gpus_per_node: 1
cpus_per_task: 8
mem_gb: 64
timeout_min: 60
partition: null
max_num_timeout: 0  # requeues after a timeout; use them with save.every and resume=auto
