# Fine-tunes SmolLM2-135M with LoRA, in under 15 minutes on two cores. docs/fine-tuning.md describes the chats file.
task:
  name: lm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  context: 256
  scan: true
  remat: dots  # On a CPU, computing the rest again takes less time than storing it.
lora: {rank: 8, alpha: 16}
data:
  train: "data/chats.jsonl[:-100]"
  eval: "data/chats.jsonl[-100:]"
steps: 120
batch_size: 2
optimizer:
  name: adamw
  learning_rate: {schedule: wsd, base: 1.0e-3, warmup: 5%, cooldown: 80%}
  weight_decay: 0
ema: null
eval: {every: null}
log: {every: 10}
