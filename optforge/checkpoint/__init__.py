"""Checkpoints, and a run's full weights.

A checkpoint is a folder that any back end can read, on any number of ranks:

    checkpoint.json   the manifest: the step, each tensor's shape and dtype, and the checksums of the other files
    __0_0.distcp ...  each rank's shards of the weights and of the optimizer's state, in torch's DCP format
    .metadata         DCP's index of those shards
    state.pt          the rest of the optimizer, the scheduler and the loss scale
    rank0.pt ...      each rank's random state, and the caller's `extra`

saving.py decides what of a run goes into it. writer.py, reader.py and folder.py know only tensors and files.
"""
