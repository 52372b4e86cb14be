"""The checkpointing group: blocks that recompute their activations in the backward pass."""
