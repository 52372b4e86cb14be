kind: custom
_target_: null  # returns a Dataset or (train, validation); further data.* keys are its arguments
val_fraction: 0.05
workers: null  # loader processes; null is 2 on a GPU and 0 on a CPU
