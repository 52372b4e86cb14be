# The recipe groups alone. An app includes this at its root (`- recipe`) or under a key (`- recipe@train`).
defaults:
  - precision: fp32
  - compile_mode: none
  - checkpointing: none
  - sharding: none
  - cuda_graphs: none
  - attention: auto
  - fusion: auto
  - pipeline: none
  - _self_

micro_batch: null  # samples a rank runs at once; null is all of its share
clip_norm: null  # null is no clipping
