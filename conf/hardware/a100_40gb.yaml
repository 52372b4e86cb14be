# The rates are from the NVIDIA A100 datasheet, SXM, without sparsity.
name: a100_40gb
device_name: NVIDIA A100-SXM4-40GB
capability: [8, 0]  # NVIDIA's list of CUDA GPUs
memory_gb: 39.4  # what CUDA reports, which is less than the nominal size
fp32_tflops: 19.5
tf32_tflops: 156
half_tflops: 312
memory_gb_per_s: 1555
link_gb_per_s: 300  # NVLink 3, in one direction
host_gb_per_s: 32  # PCIe 4.0 x16, in one direction
network_gb_per_s: 25  # 200 Gb/s for each GPU, as in the DGX A100 datasheet
gpus_per_node: 8
arithmetic_speed: 1.12  # as the 80 GB card
is_checked: true
