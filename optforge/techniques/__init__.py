"""The techniques of a recipe. Each changes the model in place and keeps its state-dict keys."""
