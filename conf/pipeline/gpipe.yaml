# All forward passes, then all backward passes.
name: gpipe
stages: 2  # ranks along the pipeline
chunks: 1  # pieces of the model on each rank
split_points: []  # the module that begins each later piece; empty balances them
memory_limit_mb: null  # of each stage
max_in_flight: null  # for gpipe
send_dtype: null  # bf16 halves what crosses between stages
