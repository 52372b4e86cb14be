# The maker's published rates: dense, with fp32 accumulation.
name: rtx_a6000
device_name: NVIDIA RTX A6000
capability: [8, 6]  # NVIDIA's list of CUDA GPUs
memory_gb: 47.4  # about what torch reports, which is less than the nominal size
fp32_tflops: 38.7
tf32_tflops: 77.4
half_tflops: 154.8
memory_gb_per_s: 768
link_gb_per_s: 32  # PCIe 4.0 x16, in one direction
host_gb_per_s: 32  # PCIe 4.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
