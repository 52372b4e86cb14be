"""Builds the model of a job, and exports it. The models are ordinary modules that know nothing of recipes.

`build.py` is the place to start: it picks the builder for `model=`, and then adds tokens, weights and adapters.
`exporters.py` and `adapters.py` write a trained model in the forms that other tools load. They read its weights
one at a time through `trained_weights.py`.
"""
