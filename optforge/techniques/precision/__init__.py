"""The precision group: the dtypes of the weights and of the arithmetic."""
