kind: tokens
path: null  # a folder with train.bin and val.bin, uint16
workers: null  # loader processes; null is 2 on a GPU and 0 on a CPU
