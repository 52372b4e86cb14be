"""Pipeline parallelism on torch.distributed.pipelining.

The model is not rewritten. Every stage runs the model's own forward method on the batch, and so works out masks and
positions for itself. A layer of an earlier stage returns what that stage has sent, and the pass ends after the stage's
last layer.

A chunk is a run of consecutive layers, and a stage is a rank's chunks. Most schedules have one chunk on each stage.
With 4 chunks on 2 stages, stage 0 holds chunks 0 and 2.

    split.py      chooses the cuts between the chunks, from a trace of the layers
    chunks.py     runs one chunk as a module from tensor to tensor
    schedules.py  runs the micro-batches through the chunks
    stages.py     is the back end, which places the weights and reduces the gradients
"""
