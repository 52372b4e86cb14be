# Recompute every block in backward, and keep its input on the host until then.
name: offload
modules: []  # class names to wrap in place of the repeated blocks
blocks: null  # wrap only this many, from the first on
