# The rates are from the NVIDIA L4 datasheet, without sparsity.
name: l4
device_name: NVIDIA L4
capability: [8, 9]  # NVIDIA's list of CUDA GPUs
memory_gb: 22.0  # what CUDA reports, which is less than the nominal size
fp32_tflops: 30.3
tf32_tflops: 60
half_tflops: 121
memory_gb_per_s: 300
link_gb_per_s: 32  # PCIe 4.0 x16, in one direction
host_gb_per_s: 32  # PCIe 4.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
