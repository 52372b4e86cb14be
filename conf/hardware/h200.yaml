# The rates are from the NVIDIA H200 datasheet, SXM, without sparsity.
name: h200
device_name: NVIDIA H200
capability: [9, 0]  # NVIDIA's list of CUDA GPUs
memory_gb: 139.7  # what CUDA reports, which is less than the nominal size
fp32_tflops: 67
tf32_tflops: 494
half_tflops: 989
memory_gb_per_s: 4800
link_gb_per_s: 450  # NVLink 4, in one direction
host_gb_per_s: 64  # PCIe 5.0 x16, in one direction
network_gb_per_s: 50  # 400 Gb/s for each GPU, as in the DGX H200 datasheet
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: true
