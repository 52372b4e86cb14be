"""Where weights and gradients live: one device, DDP, FSDP2 or DeepSpeed."""
