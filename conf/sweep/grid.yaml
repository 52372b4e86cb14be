# @package _global_
# Estimates for 49 shapes of the seven presets, as plain PyTorch would train them.
defaults:
  - override /hardware: h100
  - override /fusion: none
  - override /optimizer: adam

task: estimate

estimate:
  cases:
    - model=t5_large batch_size=6 seq_len=512 precision=fp16
    - model=t5_large batch_size=4 seq_len=1024 precision=fp16_true
    - model=t5_large batch_size=1 seq_len=2048 precision=fp16_true checkpointing=full
    - model=t5_large batch_size=2 seq_len=1024 precision=fp32 checkpointing=full
    - model=t5_large batch_size=1 seq_len=2048 precision=fp16 checkpointing=full
    - model=t5_large batch_size=1 seq_len=2048 precision=fp32 checkpointing=full
    - model=gpt2_large batch_size=16 seq_len=512 precision=fp16
    - model=gpt2_large batch_size=16 seq_len=1024 precision=fp16_true
    - model=gpt2_large batch_size=16 seq_len=2048 precision=fp16_true checkpointing=full +model.config.n_positions=2048
    - model=gpt2_large batch_size=8 seq_len=4096 precision=fp16_true checkpointing=full +model.config.n_positions=4096
    - model=gpt2_large batch_size=8 seq_len=1024 precision=fp16
    - model=gpt2_large batch_size=8 seq_len=2048 precision=fp32 checkpointing=full +model.config.n_positions=2048
    - model=gpt2_large batch_size=2 seq_len=8192 precision=fp16_true checkpointing=full +model.config.n_positions=8192
    - model=gpt2_large batch_size=16 seq_len=2048 precision=fp32 checkpointing=full +model.config.n_positions=2048
    - model=vit_h14 batch_size=32 image_size=224 precision=fp32
    - model=vit_h14 batch_size=64 image_size=224 precision=fp16
    - model=vit_h14 batch_size=64 image_size=224 precision=fp16_true
    - model=vit_h14 batch_size=128 image_size=224 precision=fp16_true checkpointing=full
    - model=vit_h14 batch_size=256 image_size=224 precision=fp16_true checkpointing=full
    - model=vit_h14 batch_size=64 image_size=224 precision=fp32 checkpointing=full
    - model=clip_l14 batch_size=32 seq_len=20 image_size=336 precision=fp32
    - model=clip_l14 batch_size=64 seq_len=20 image_size=336 precision=fp16
    - model=clip_l14 batch_size=64 seq_len=20 image_size=336 precision=fp16_true checkpointing=full
    - model=clip_l14 batch_size=128 seq_len=20 image_size=336 precision=fp16_true checkpointing=full
    - model=clip_l14 batch_size=64 seq_len=20 image_size=336 precision=fp32 checkpointing=full
    - model=llama32_1b batch_size=4 seq_len=1024 precision=fp32
    - model=llama32_1b batch_size=4 seq_len=2048 precision=fp16_true checkpointing=full
    - model=llama32_1b batch_size=4 seq_len=4096 precision=fp16_true checkpointing=full
    - model=llama32_1b batch_size=8 seq_len=2048 precision=fp16_true checkpointing=full
    - model=llama32_1b batch_size=2 seq_len=8192 precision=fp16_true checkpointing=full
    - model=llama32_1b batch_size=4 seq_len=1024 precision=fp16
    - model=llama32_1b batch_size=4 seq_len=2048 precision=fp32 checkpointing=full
    - model=llama32_1b batch_size=1 seq_len=16384 precision=fp16_true checkpointing=full
    - model=llama32_1b batch_size=8 seq_len=2048 precision=fp32 checkpointing=full
    - model=gemma_2b batch_size=8 seq_len=512 precision=fp16
    - model=gemma_2b batch_size=8 seq_len=1024 precision=fp16_true
    - model=gemma_2b batch_size=4 seq_len=2048 precision=fp16_true checkpointing=full
    - model=gemma_2b batch_size=2 seq_len=4096 precision=fp16_true checkpointing=full
    - model=gemma_2b batch_size=4 seq_len=1024 precision=fp32 checkpointing=full
    - model=gemma_2b batch_size=2 seq_len=2048 precision=fp32 checkpointing=full
    - model=gemma_2b batch_size=2 seq_len=2048 precision=fp16
    - model=convnextv2_huge batch_size=16 image_size=224 precision=fp32
    - model=convnextv2_huge batch_size=32 image_size=224 precision=fp16
    - model=convnextv2_huge batch_size=64 image_size=224 precision=fp16
    - model=convnextv2_huge batch_size=64 image_size=224 precision=fp16_true
    - model=convnextv2_huge batch_size=128 image_size=224 precision=fp16_true checkpointing=full
    - model=convnextv2_huge batch_size=32 image_size=224 precision=fp32 checkpointing=full
    - model=convnextv2_huge batch_size=256 image_size=224 precision=fp16_true checkpointing=full
    - model=convnextv2_huge batch_size=128 image_size=224 precision=fp32 checkpointing=full
