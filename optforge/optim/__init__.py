"""optforge's optimizers, and what steps any optimizer in another way."""
