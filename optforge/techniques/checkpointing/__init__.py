"""The checkpointing group."""
