# ZeRO-3 with the optimizer and the weights on the host.
name: zero3_offload
shard_size: null  # hybrid: ranks that share one copy of the model
scope: block  # or model: gather all weights at once
check_order: true  # refuse, and do not hang, when ranks run different blocks
compression: none  # of gradients: bf16 or powersgd
powersgd_rank: 4
gather: auto  # or fp32: gather weights in fp32 under a mixed precision too
