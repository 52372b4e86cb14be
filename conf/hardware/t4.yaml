# The rates are from the NVIDIA T4 datasheet.
name: t4
device_name: Tesla T4
capability: [7, 5]  # NVIDIA's list of CUDA GPUs
memory_gb: 14.6  # what CUDA reports, which is less than the nominal size
fp32_tflops: 8.1
tf32_tflops: 8.1
half_tflops: 65
memory_gb_per_s: 320
link_gb_per_s: 16  # PCIe 3.0 x16, in one direction
host_gb_per_s: 16  # PCIe 3.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
