"""The compile_mode group: torch.compile, and what it does to an estimate."""
