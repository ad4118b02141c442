# nanoGPT's run for a CPU, on the characters of Tiny Shakespeare. docs/lm.md says where to get the text.
task: {name: lm, tokenizer: characters, context: 64, packing: windows, layers: 4, heads: 4, width: 128}
data:
  train: "data/tinyshakespeare/input.txt[:90%]"
  eval: "data/tinyshakespeare/input.txt[90%:]"
steps: 2000
batch_size: 12
optimizer:
  name: adamw
  learning_rate: {schedule: cosine, base: 1.0e-3, end: 1.0e-4, warmup: 100}
  b2: 0.99
  weight_decay:
    - {role: [bias, norm], value: 0}
    - {value: 0.1}
ema: {decay: 0.99}
eval: {every: 25%, batch_size: 32}
log: {every: 100}
