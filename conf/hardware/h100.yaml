# The rates are from the NVIDIA H100 datasheet, SXM, without sparsity.
name: h100
device_name: NVIDIA H100 80GB HBM3
capability: [9, 0]  # NVIDIA's list of CUDA GPUs
memory_gb: 79.2  # what CUDA reports, which is less than the nominal size
fp32_tflops: 67
tf32_tflops: 494
half_tflops: 989
memory_gb_per_s: 3350
link_gb_per_s: 450  # NVLink 4, in one direction
host_gb_per_s: 64  # PCIe 5.0 x16, in one direction
network_gb_per_s: 50  # 400 Gb/s for each GPU, as in the DGX H100 datasheet
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: true
