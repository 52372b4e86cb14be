# The rates are from the NVIDIA HGX B200 datasheet, for one GPU, without sparsity.
name: b200
device_name: NVIDIA B200
capability: [10, 0]  # NVIDIA's list of CUDA GPUs
memory_gb: 178.3  # what CUDA reports, which is less than the nominal size
fp32_tflops: 75
tf32_tflops: 1100
half_tflops: 2250
memory_gb_per_s: 7700
link_gb_per_s: 900  # NVLink 5, in one direction
host_gb_per_s: 64  # PCIe 5.0 x16, in one direction
network_gb_per_s: 50  # 400 Gb/s for each GPU, as in the DGX B200 datasheet
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
