# As bf16, with the matmuls of the blocks' linear layers in float8 (Ada, Hopper and later; emulated on a CPU).
name: fp8
scaling: tensorwise  # rowwise is closer to bf16, and gains less
min_width: null  # layers with a smaller side stay in bf16; null leaves there those that a GPU would not speed up
