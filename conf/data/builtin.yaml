# The English text of Python's own help topics.
kind: builtin
workers: null  # loader processes; null is 2 on a GPU and 0 on a CPU
