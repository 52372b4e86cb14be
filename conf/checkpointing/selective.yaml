# Keep matmul and attention results, recompute the rest.
name: selective
modules: []  # class names to wrap in place of the repeated blocks
blocks: null  # wrap only this many, from the first on
