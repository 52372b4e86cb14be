# Recompute every other block.
name: half
modules: []  # class names to wrap in place of the repeated blocks
