# fp32 with matmuls on TF32 tensor cores (Ampere and later).
name: tf32
