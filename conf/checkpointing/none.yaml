# Keep every activation.
name: none
modules: []  # class names to wrap in place of the repeated blocks
blocks: null  # wrap only this many, from the first on
