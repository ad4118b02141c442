"""Teaches a language model to prefer one answer to another (Rafailov et al., 2023, "Direct Preference Optimization").

elf train --config=dpo.py --workdir=runs/dpo

Each line of preferences.jsonl has three texts: a "prompt", the "chosen" answer and the "rejected" one.
"""

import dataclasses
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import tokenizers

import elf
from elf.recipes.lm import LanguageModel


@dataclasses.dataclass(kw_only=True)
class Preferences(LanguageModel):
    beta: float = 0.1
    end_token: str = "<|endoftext|>"

    def cache_key(self):
        return [super().cache_key(), self.context, self.end_token]

    def prepare(self, source, *, train):
        """Yields both answers behind their prompt, padded to one length."""
        file = Path(self.tokenizer, "tokenizer.json")
        if not file.exists():
            file = huggingface_hub.hf_hub_download(self.tokenizer, "tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
        if hasattr(tokenizer, "compile"):  # Release 1 of the library needs this.
            tokenizer = tokenizer.compile()
        for number, row in enumerate(source):
            prompt = tokenizer.encode(row["prompt"]).ids
            ids = np.zeros((2, self.context + 1), np.int32)
            is_answer = np.zeros(ids.shape, bool)
            for side, name in enumerate(["chosen", "rejected"]):
                whole = prompt + tokenizer.encode(row[name] + self.end_token, add_special_tokens=False).ids
                if len(whole) > self.context + 1:
                    raise elf.ConfigError(f"{source.where(number)} has {len(whole)} tokens.", "task.context")
                ids[side, : len(whole)] = whole
                is_answer[side, len(prompt) : len(whole)] = True
            yield {"ids": ids, "is_answer": is_answer}

    def examples(self, source, *, train):
        return source  # The pairs are not packed.

    def loss(self, variables, batch, context):
        """The reference is the weights that the run began with."""
        ids = batch["ids"].reshape(-1, self.context + 1)
        gains = self.token_losses(context.reference, ids) - self.token_losses(variables, ids, context)
        rewards = self.beta * (gains.reshape(-1, 2, self.context) * batch["is_answer"][..., 1:]).sum(-1)
        margin = rewards[:, 0] - rewards[:, 1]
        return elf.Output(-jax.nn.log_sigmoid(margin), metrics={"accuracy": margin > 0, "margin": margin})

    def summarize(self, means):
        return {}  # This loss has no perplexity.


def get_config():
    return {
        "task": {"name": "dpo:Preferences", "pretrained": "distilbert/distilgpt2", "context": 64},
        "lora": {"rank": 8},
        "data": {"train": "preferences.jsonl[:90%]", "eval": "preferences.jsonl[90%:]"},
        "steps": 100,
        "batch_size": 4,
        "optimizer": {"learning_rate": 1e-4, "weight_decay": 0},
        "ema": None,
    }
