# The maker's published rates: dense, with fp32 accumulation.
name: rtx_pro_6000
device_name: NVIDIA RTX PRO 6000 Blackwell Workstation Edition
capability: [12, 0]  # NVIDIA's list of CUDA GPUs
memory_gb: 95.0  # about what torch reports, which is less than the nominal size
fp32_tflops: 126
tf32_tflops: 251.9
half_tflops: 503.8
memory_gb_per_s: 1792
link_gb_per_s: 64  # PCIe 5.0 x16, in one direction
host_gb_per_s: 64  # PCIe 5.0 x16, in one direction
network_gb_per_s: 12.5  # an assumption: 100 Gb/s for each GPU
gpus_per_node: 8
arithmetic_speed: 1.0
is_checked: false
