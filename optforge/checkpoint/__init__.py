"""The checkpoint format. It knows tensors and folders, and nothing of models or back ends."""
