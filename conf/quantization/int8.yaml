# Frozen linear weights in 8.25 bits.
name: int8
skip: []  # linear layers to leave as they are, by a part of their names
