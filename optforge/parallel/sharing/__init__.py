"""Ranks that share each sample: tensor_parallel and context_parallel."""
