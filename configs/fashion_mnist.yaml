# Two convolutions on Fashion-MNIST. A few minutes on a laptop.
task:
  name: classify
  model: cnn
  widths: [16, 64, 256]
  dropout: 0.4
  label_smoothing: 0.05
data:
  train: tfds:fashion_mnist@train
  eval: tfds:fashion_mnist@test
epochs: 8
batch_size: 128
optimizer:
  name: adamw
  learning_rate: {schedule: cosine, base: 3.0e-3, warmup: 3%}
  weight_decay: 0.05
ema: {decay: 0.995}
eval: {every: 1 epoch, batch_size: 500}
log: {every: 100}
