# The maker's published rates: dense, with fp32 accumulation.
name: rtx4090
device_name: NVIDIA GeForce RTX 4090
capability: [8, 9]  # NVIDIA's list of CUDA GPUs
memory_gb: 23.5  # about what torch reports, which is less than the nominal size
fp32_tflops: 82.6
tf32_tflops: 82.6
half_tflops: 165.2
memory_gb_per_s: 1008
link_gb_per_s: 32  # PCIe 4.0 x16, in one direction
host_gb_per_s: 32  # PCIe 4.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.42  # from one run; with its halved rate a GeForce card comes close to its peak
is_checked: true
