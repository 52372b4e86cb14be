# Frozen weights stay as they are stored.
name: none
skip: []  # linear layers to leave as they are, by a part of their names
