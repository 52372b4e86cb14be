# Random samples in the shape that the model takes.
kind: synthetic
samples: 4096
workers: null  # loader processes; null is 2 on a GPU and 0 on a CPU
