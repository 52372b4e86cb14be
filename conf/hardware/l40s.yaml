# The rates are from the NVIDIA L40S datasheet, without sparsity.
name: l40s
device_name: NVIDIA L40S
capability: [8, 9]  # NVIDIA's list of CUDA GPUs
memory_gb: 44.4  # what CUDA reports, which is less than the nominal size
fp32_tflops: 91.6
tf32_tflops: 183
half_tflops: 362
memory_gb_per_s: 864
link_gb_per_s: 32  # PCIe 4.0 x16, in one direction
host_gb_per_s: 32  # PCIe 4.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
