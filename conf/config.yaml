defaults:
  - recipe
  - _self_
  - data: builtin
  - model: tiny_gpt
  - optimizer: adamw
  - schedule: cosine
  - logger: wandb
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: train
steps: 50
epochs: null  # in place of steps
batch_size: 16  # global, whatever the number of ranks
seq_len: 128
image_size: null  # null is the model's own
eval_every: 25  # null validates at the end only
eval_batches: 4  # null is the whole validation set
log_every: 10
device: auto  # cpu, cuda, cuda:1
ranks: auto
seed: 0
profile: false

generate:
  prompts: ["The meaning of life is"]
  new_tokens: 64
  temperature: 0.0  # 0 is greedy
  top_k: null

bench:
  train_batches: [4, 12]
  decode_batches: [1, 12]
  new_tokens: 128
  accumulation: 1
  repeats: 5

verify:
  steps: 3
  tolerance: null  # null follows from the precision

hydra:
  job:
    name: optforge
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  help:
    template: |
      optforge: train a model under a recipe.

        optforge precision=bf16 sharding=hybrid
        optforge model=gpt2 data=text data.path=book.txt compile_mode=default
        optforge -m precision=fp32,bf16 sharding=none,full

      Tasks (task=NAME): train, evaluate, generate, bench, verify

      Groups (GROUP=OPTION):

      $APP_CONFIG_GROUPS
      Keys (KEY=VALUE, as in optimizer.lr=1e-4):

      $CONFIG
