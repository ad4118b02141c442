# ELF-B on OpenWebText, as published. ELF-M trained for 4 epochs and ELF-L for 3. docs/flow.md says how to get the data.
task:
  name: flow
  model: ELF-B
  max_length: 1024
  truncate: true
  samplers:
    - {method: sde, steps: 32, gamma: 1.5, self_guidance: 3}
    - {method: sde, steps: 64, gamma: 1.0, self_guidance: 3}
  num_samples: 1000
data: {train: embedded-language-flows/openwebtext-t5}
seed: 42
epochs: 5
batch_size: 512
precision: bfloat16  # The published runs used float32.
optimizer:
  name: muon
  learning_rate: {schedule: constant, base: 2.0e-3, warmup: 0.5 epochs}
  matrices: {ndim: 2}
  scale: width
  adam_nesterov: true
ema: {decay: 0.9999, warmup: false}
eval: {task_every: 1 epoch, weights: [ema]}
log: {every: 100}
