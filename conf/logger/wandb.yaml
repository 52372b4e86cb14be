kind: wandb
project: optforge
entity: null
name: null
tags: []
mode: null  # online, offline or disabled; null is offline when there is no API key
