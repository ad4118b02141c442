# GPT-2 small with nanoGPT's settings for OpenWebText: 124M parameters, half a million tokens a step.
# It is meant for accelerators. `elf plan` gives the accumulation that fits yours.
task:
  name: lm
  tokenizer: openai-community/gpt2
  context: 1024
  packing: stream
  layers: 12
  heads: 12
  width: 768
  pad_vocabulary: true
data:
  train: "data/openwebtext.jsonl[:-4000]"
  eval: "data/openwebtext.jsonl[-4000:]"
steps: 600000
batch_size: 480
accumulation: {steps: 15}
precision: bfloat16
optimizer:
  name: adamw
  learning_rate: {schedule: cosine, base: 6.0e-4, end: 6.0e-5, warmup: 2000}
  b2: 0.95
  weight_decay:
    - {role: [bias, norm], value: 0}
    - {value: 0.1}
eval: {every: 2000}
checkpoint: {every: 2000}
