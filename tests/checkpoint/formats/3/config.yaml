task:
  name: tests.toys:linen_task
  width: 4
data:
  train: python:tests.toys:blobs
  eval: null
  tfds_dir: null
  cache_dir: null
  max_cache_gb: null
  workers: auto
  worker_kind: threads
  max_bad_examples: 0
  rgb_fields:
  - image
  prefetch: 2
seed: 0
steps: 12
epochs: null
batch_size: 8
accumulation:
  steps: 1
  mode: auto
optimizer:
  name: muon
  learning_rate: 0.05
  weight_decay: 0.0
  clip:
    method: global_norm
    value: 1.0
  freeze:
    glob: hidden/bias
  freeze_statistics: true
  modifiers: []
  matrices:
    role: matrix
  momentum: 0.95
  ns_steps: 5
  coefficients: classic
  ns_dtype: null
  scale: rms
  b1: 0.9
  b2: 0.999
  eps: 1e-08
  adam_nesterov: false
phases: null
ema:
  decay: 0.999
  warmup: true
  collections:
  - batch_stats
  posthoc_every: null
precision: float32
matmul_precision: null
deterministic: auto
mesh:
  data: 1
  fsdp: 1
  tensor: 1
guard:
  max_skipped: 10
  divergence: true
  spike: null
  skip_steps: []
  stall_seconds: 600.0
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 3
  keep_every: null
  best: null
init: null
lora:
  rank: 2
  alpha: 16.0
  params:
    role: matrix
  train:
    not:
      glob: hidden/*
eval:
  every: 10%
  task_every: null
  batch_size: null
  max_examples: null
  weights: null
stop: null
sample:
  every: null
  num_samples: 4
log:
  every: 5
  norms: null
  tensorboard: false
  report: true
  wandb: null
  profile: null
