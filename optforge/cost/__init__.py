"""What a callable costs, found on fake tensors."""
