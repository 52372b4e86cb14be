"""The compile_mode group."""
