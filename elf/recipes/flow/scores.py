"""Scores generated texts, against references or with a language model."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import linen

import elf
from elf.recipes.text import pretrained
from elf.recipes.text.head import cross_entropy
from elf.recipes.text.huggingface.configs import Reader
from elf.recipes.text.huggingface.weights import Weights
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.tokenizers import Pretrained
from elf.recipes.text.transformer import Shape, Transformer

_KEY = "task.scorer"
_LOSS_CHUNK = 32


def libraries() -> tuple[Any, Any]:
    """Imports and returns the optional modules that compute BLEU and ROUGE."""
    return pretrained.need("sacrebleu", "flow"), pretrained.need("rouge_score.rouge_scorer", "flow")


def overlap(texts: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Returns BLEU and ROUGE, on the scale from 0 to 100 on which they are published."""
    sacrebleu, rouge = libraries()
    bleu = sacrebleu.BLEU(lowercase=True, effective_order=True, force=True).corpus_score(texts, [references])
    scorer = rouge.RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    per_text = [scorer.score(reference, text) for text, reference in zip(texts, references, strict=True)]
    scores = {"bleu": bleu.score}
    for name in per_text[0]:
        f_measures = [text_scores[name].fmeasure for text_scores in per_text]
        scores[name] = 100 * float(np.mean(f_measures))
    return scores


class Scorer:
    """Computes Gen-PPL, the perplexity of texts under a GPT-2 model. It reads the weights only when it scores."""

    def __init__(self, model: str, max_length: int, batch_size: int) -> None:
        self._model = PretrainedModel(model, _KEY)
        self._max_length = max_length
        self._batch_size = batch_size
        shape = Reader(self._model.checked_config("gpt2"), model, _KEY).shape()
        self._shape = dataclasses.replace(shape, scan=True)
        self._tokenizer = Pretrained(self._model)
        if max_length > self._shape.context:
            problem = f"{model} reads {self._shape.context} tokens, not {max_length}."
            raise elf.ConfigError(problem, f"{_KEY}_max_length")

    def __call__(self, texts: Sequence[str]) -> dict[str, float]:
        """Returns Gen-PPL, Gen-PPL with each text's tokens shuffled as a baseline, and the texts' unigram entropy.

        A text that repeats one word has a good perplexity, and only its low entropy shows the problem.
        """
        non_empty = [text for text in texts if text.strip()]
        rows = [ids[: self._max_length] for ids in self._tokenizer.encode(non_empty)]
        if not rows:
            return dict.fromkeys(("gen_ppl", "gen_ppl_shuffled", "entropy"), math.nan)
        unread = Weights(self._model, self._shape).unread()
        params = jax.tree.map(lambda array: jax.device_put(np.asarray(array)), linen.unbox(unread["params"]))
        rng = np.random.default_rng(0)
        shuffled = [rng.permutation(ids) for ids in rows]
        return {
            "gen_ppl": self._perplexity(params, rows),
            "gen_ppl_shuffled": self._perplexity(params, shuffled),
            "entropy": float(np.mean([_unigram_entropy(ids) for ids in rows])),
        }

    def _perplexity(self, params: Any, rows: list[np.ndarray]) -> float:
        """Returns the perplexity pooled over all rows, from each one's second token on.

        A row that is shorter than the longest is also scored on one end token.
        """
        (end,) = self._tokenizer.ending
        longest = max(map(len, rows))
        width = min(_LOSS_CHUNK * math.ceil(longest / _LOSS_CHUNK), self._shape.context)
        num_batches = math.ceil(len(rows) / self._batch_size)
        ids = np.full((num_batches * self._batch_size, width + 1), end, np.int32)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
        batches = ids.reshape(num_batches, self._batch_size, width + 1)
        losses = np.concatenate([_losses(self._shape, params, batch) for batch in batches])
        is_end = ids[: len(rows), :longest] == end
        scored = (~is_end | (is_end.cumsum(1) == 1))[:, 1:]
        if not scored.any():
            return math.nan
        return math.exp(losses[: len(rows), : longest - 1][scored].mean(dtype=np.float64))


def _unigram_entropy(ids: np.ndarray) -> float:
    _, counts = np.unique(ids, return_counts=True)
    frequencies = counts / len(ids)
    return -(frequencies * np.log(frequencies + 1e-10)).sum()


@functools.partial(jax.jit, static_argnums=0)
def _losses(shape: Shape, params: Any, ids: jax.Array) -> jax.Array:
    features, _ = Transformer(shape).apply({"params": params}, ids[:, :-1])
    chunk = math.gcd(_LOSS_CHUNK, ids.shape[1] - 1)
    return cross_entropy(params, features, ids[:, 1:], chunk)  # type: ignore[arg-type]
