# The maker's published rates: dense, with fp32 accumulation.
name: rtx5090
device_name: NVIDIA GeForce RTX 5090
capability: [12, 0]  # NVIDIA's list of CUDA GPUs
memory_gb: 31.3  # about what torch reports, which is less than the nominal size
fp32_tflops: 104.8
tf32_tflops: 104.8
half_tflops: 209.5
memory_gb_per_s: 1792
link_gb_per_s: 64  # PCIe 5.0 x16, in one direction
host_gb_per_s: 64  # PCIe 5.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.42  # an assumption: as the RTX 4090
is_checked: false
