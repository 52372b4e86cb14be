"""Functions of tensors, each beside its plain reference. Nothing here knows of models or recipes."""
