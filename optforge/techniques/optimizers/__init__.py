"""Optimizers with less state than AdamW, which give the same update however the weights are sharded."""
