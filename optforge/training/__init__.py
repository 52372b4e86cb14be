"""Builds a run and trains with it.

- assembly.py builds the parts of a run, in order. run.py is the `Run` that a user holds.
- trainer.py has the training step. Read `Trainer.train_step` first.
- passes.py runs the model forward and backward, and update.py reduces, clips and steps.
- The other files each hold one variation of that step: a pipeline, a CUDA graph, a gradient cache, the user's own loop.
"""
