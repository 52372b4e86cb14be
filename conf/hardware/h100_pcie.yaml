# The maker's published rates: dense, with fp32 accumulation.
name: h100_pcie
device_name: NVIDIA H100 PCIe
capability: [9, 0]  # NVIDIA's list of CUDA GPUs
memory_gb: 79.1  # about what torch reports, which is less than the nominal size
fp32_tflops: 51
tf32_tflops: 378
half_tflops: 756
memory_gb_per_s: 2000
link_gb_per_s: 64  # PCIe 5.0 x16, in one direction
host_gb_per_s: 64  # PCIe 5.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
