# A small CNN on scikit-learn's 8 x 8 digits. It needs no download and takes seconds.
task:
  name: classify
  model: cnn
  widths: [32, 64, 128]
  dropout: 0.2
  label_smoothing: 0.1
data:
  train: tfds:digits@train
  eval: tfds:digits@test
steps: 600
batch_size: 64
optimizer:
  name: adamw
  learning_rate: {schedule: cosine, base: 3.0e-3, warmup: 5%}
  weight_decay: 0.01
ema: {decay: 0.99}
