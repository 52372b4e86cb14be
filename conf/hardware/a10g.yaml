# The rates are from the NVIDIA A10G datasheet for AWS, without sparsity.
name: a10g
device_name: NVIDIA A10G
capability: [8, 6]  # NVIDIA's list of CUDA GPUs
memory_gb: 22.0  # what CUDA reports, which is less than the nominal size
fp32_tflops: 35
tf32_tflops: 35
half_tflops: 70
memory_gb_per_s: 600
link_gb_per_s: 32  # PCIe 4.0 x16, in one direction
host_gb_per_s: 32  # PCIe 4.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
