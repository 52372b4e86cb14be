kind: custom
_target_: null  # a subclass of optforge.methods.method.Method; further method.* keys are its fields
