"""Data parallelism: DDP, FSDP2 and DeepSpeed's ZeRO."""
