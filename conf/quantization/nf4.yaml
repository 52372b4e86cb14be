# Frozen linear weights in 4.25 bits. With model.lora this is QLoRA.
name: nf4
skip: []  # linear layers to leave as they are, by a part of their names
