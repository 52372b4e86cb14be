"""What the tasks in tasks/ share. A job is one run of the command line, with one config.

`settle.py` turns a config into the `Job` that runs, and `context.py` builds its model, data and run on each rank.
`training_loop.py` trains, with `feeds.py` for its batches and `checkpointer.py` for its checkpoints.
"""
