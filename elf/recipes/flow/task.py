"""The recipe `flow`."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import FiniteFloat, NonNegativeFloat, PositiveInt

import elf
from elf.recipes.flow import latents, objective, rows, scores, t5
from elf.recipes.flow.generation import Generator
from elf.recipes.flow.network import Network
from elf.recipes.flow.objective import Split
from elf.recipes.flow.options import Options, Sampler
from elf.recipes.flow.rows import Batch
from elf.recipes.text import corpus, pretrained
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.tokenizers import Pretrained

_NUM_LOGGED_SAMPLES = 8


@dataclasses.dataclass(kw_only=True)
class Flow(Options, elf.Task):
    def cache_key(self) -> Any:
        key = {
            "version": 2,  # Raise it with any change to what the helpers of `describe` or `prepare` give.
            "tokenizer": self._tokenizer_files.digests(),
            "max_length": self.max_length,
            "max_input_length": self.max_input_length,
            "pad_token": self.pad_token,
            "truncate": self.truncate,
            "max_vocabulary": self.max_vocabulary,
        }
        if not self.cache_latents:
            return key
        return key | {
            "encoder": self._encoder_digests,
            "latent_mean": self.latent_mean,
            "latent_std": self.latent_std,
            "drops_conditions": bool(self.label_drop_prob),
        }

    def describe(self, source: Any) -> dict[str, Any]:
        prompt = rows.first_condition(source, self._tokenizer)
        info: dict[str, Any] = {"conditional": prompt is not None, "prompt": prompt}
        if self.max_vocabulary:
            pairs = rows.pairs(source, self._tokenizer, self.max_length, conditional=info["conditional"])
            pads_with_end = self._pads_with_end(info)
            info["vocabulary"] = rows.frequent(pairs, self._tokenizer, self.max_vocabulary, pads_with_end=pads_with_end)
        return info

    def prepare(self, source: Any, *, train: bool) -> Iterator[Batch]:
        examples = self._rows(source, with_references=self.info["conditional"] and not train)
        if self.cache_latents:
            return latents.added(self, self._encoder, examples, train=train)
        return examples

    def files_to_keep(self) -> dict[str, Path | bytes]:
        return self._encoder_files.files_to_keep() | self._tokenizer_files.files_to_keep()

    def prepares_on_devices(self) -> bool:
        return self.cache_latents

    def constants(self) -> dict[str, Any]:
        # With cached latents, the encoder is needed only to encode the conditions of samples.
        if self.cache_latents and self.info.get("conditional") is False:
            return {}
        return self._encoder

    def init(self, key: jax.Array, batch: Batch) -> dict[str, Any]:
        z = jnp.zeros((1, 1, self._network.latent))
        ones = jnp.ones(1)
        variables = dict(self._network.init(key, z, z, ones, ones, method="denoise"))
        return jax.tree.map(lambda x: x.astype(jnp.float32), variables)  # `jax_enable_x64` makes some float64.

    def loss(self, variables: dict[str, Any], batch: Batch, context: elf.Context) -> elf.Output:
        """Returns the weighted denoising and decoding losses. A row takes one in training, and both in evaluation."""
        if context.train and self.num_samples:
            self._check_scoring()  # This runs while the step is traced, not in each step.
        drop_keys, row_keys = jax.vmap(jax.random.split, out_axes=1)(context.row_keys)
        drop_prob = self.label_drop_prob if context.train else 0.0
        drop = jax.vmap(lambda key: jax.random.bernoulli(key, drop_prob))(drop_keys)
        valid, given = latents.masks(batch)
        is_dropped = (drop[:, None] & given)[..., None]
        x = jnp.where(is_dropped, 0, latents.of(self, variables.get("constants"), batch, drop))
        scored = ~given & (valid | self._pads_with_end(self.info))
        classes = jnp.asarray(self._classes)[batch["ids"]]
        ce_share = self.decoder_prob
        dropout_key = context.key if context.train else None

        def losses(split: Split) -> jax.Array:
            draws = objective.draw(self, split, row_keys, x.shape[1:])
            labels = jnp.maximum(classes, 0)
            return objective.losses(
                self, self._network, variables["params"], split, x, given, labels, draws, dropout_key
            )

        if context.train:
            split = Split.of(self)
            decodes = split.places(len(x))[:, None] >= split.denoisers
            loss = l2 = ce = losses(split)
            l2_weight = scored & ~decodes
            ce_weight = scored & decodes & (classes >= 0)
            # Dividing by the fraction of rows that take each loss makes the expected loss independent of the split.
            l2_fraction = split.denoisers / split.group
            weight = l2_weight * (1 - ce_share) / l2_fraction + ce_weight * ce_share / (1 - l2_fraction)
        else:
            l2 = losses(Split(group=1, denoisers=1, estimated=int(self.self_cond_prob > 0)))
            ce = losses(Split(group=1, denoisers=0, estimated=0))
            l2_weight = scored
            ce_weight = scored & (classes >= 0)
            weight = l2_weight * (1 - ce_share) + ce_weight * ce_share
            loss = (l2 * l2_weight * (1 - ce_share) + ce * ce_weight * ce_share) / weight
        metrics = {"l2_loss": (l2, l2_weight), "ce_loss": (ce, ce_weight), "tokens": elf.metrics.Sum(valid)}
        return elf.Output(loss, weight, metrics=metrics)

    def sample(
        self,
        variables: dict[str, Any],
        key: jax.Array,
        *,
        num_samples: int,
        prompt: str | None = None,
        method: Literal["ode", "sde"] | None = None,
        steps: PositiveInt | None = None,
        gamma: NonNegativeFloat | None = None,
        guidance: FiniteFloat | None = None,
        self_guidance: FiniteFloat | None = None,
    ) -> list[str]:
        """Returns generated texts. `prompt` is their condition, by default that of the first training example."""
        if not isinstance(prompt, str | None):
            raise elf.ConfigError(f"it is {prompt!r:.80}, and must be one text.", "prompt")
        if prompt and self.info.get("conditional") is False:
            raise elf.ConfigError("this model was trained without conditions. Leave the prompt out.", "prompt")
        arguments = {
            "method": method,
            "steps": steps,
            "gamma": gamma,
            "guidance": guidance,
            "self_guidance": self_guidance,
        }
        overrides = {name: value for name, value in arguments.items() if value is not None}
        sampler = self._samplers[0].model_copy(update=overrides)
        most = self.max_input_length or self.max_length - 1
        if prompt and (length := len(self._tokenizer.encode([prompt])[0])) > most and not self.truncate:
            raise elf.ConfigError(f"it has {length:,} tokens, and the model reads at most {most:,}.", "prompt")
        row = self._prompted(prompt or self.info.get("prompt"))
        return self._generator.texts(variables, key, sampler, [row] * num_samples)

    def evaluate(self, variables: dict[str, Any], batches: Iterator[Batch], key: jax.Array) -> dict[str, Any]:
        examples = [self._prompted(None)] * self.num_samples
        if self.info["conditional"]:
            examples = list(itertools.islice(_unbatch(batches), self.num_samples))
        if not examples:
            return {}
        results: dict[str, Any] = {}
        for number, sampler in enumerate(self._samplers, 1):
            texts = self._generator.texts(variables, key, sampler, examples)
            prefix = f"sampler{number}/" if number > 1 else ""
            for name, value in self._score_texts(texts, examples).items():
                results[prefix + name] = value
            results[prefix + "samples"] = texts[:_NUM_LOGGED_SAMPLES]
        return results

    def _score_texts(self, texts: list[str], examples: list[Batch]) -> dict[str, float]:
        if self.info["conditional"]:
            return scores.overlap(texts, [str(example["reference"]) for example in examples])
        return self._scorer(texts) if self._scorer else {}

    def _check_scoring(self) -> None:
        """Loads what scoring needs, so that a missing library or model is reported before training starts."""
        if self.info["conditional"]:
            scores.libraries()
        else:
            _ = self._scorer

    def _rows(self, source: Any, *, with_references: bool) -> Iterator[Batch]:
        tokenizer = self._tokenizer
        pairs = rows.pairs(source, tokenizer, self.max_length, conditional=self.info["conditional"])
        count, cut, longest = 0, [], 0
        for index, (condition, target) in enumerate(pairs):
            row = rows.row(self, tokenizer, condition, target, self._fill)
            count += 1
            length = len(condition[: self.max_input_length]) + len(target)
            longest = max(longest, length)
            if length > self.max_length:
                cut.append(index)
            if with_references:
                row["reference"] = rows.reference(source[index], tokenizer, target)
            yield row
        if cut and not self.truncate:
            problem = (
                f"{len(cut):,} of {count:,} examples are longer than task.max_length, and would lose the end of their "
                f"target. The first is {source.where(cut[0])}. A task.max_length of {longest:,} would hold them all."
            )
            if len(cut) > corpus.MOST_CUT * count:
                advice = "Or shorten the conditions with task.max_input_length, or set task.truncate to true."
                raise elf.ConfigError(f"{problem} {advice}")
            warnings.warn(problem, elf.ElfWarning, stacklevel=1)

    def _pads_with_end(self, info: Mapping[str, Any]) -> bool:
        return self.pad_token == "eos" or (self.pad_token == "auto" and bool(info.get("conditional")))

    @property
    def _fill(self) -> int:
        return rows.end_of(self._tokenizer) if self._pads_with_end(self.info) else rows.PAD

    def _prompted(self, prompt: str | None) -> Batch:
        """Returns a row that has the prompt as its condition, and no target."""
        condition = self._tokenizer.encode([prompt or ""])[0]
        return rows.row(self, self._tokenizer, condition, rows.NOTHING, self._fill)

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self, self._network, self._tokenizer, self._ids)

    @property
    def _samplers(self) -> list[Sampler]:
        return list(self.samplers) or [Sampler()]

    @functools.cached_property
    def _encoder_files(self) -> PretrainedModel:
        return PretrainedModel(self.encoder, "task.encoder", self._kept_files)

    @functools.cached_property
    def _tokenizer_files(self) -> PretrainedModel:
        if self.tokenizer:
            return PretrainedModel(self.tokenizer, "task.tokenizer", self._kept_files)
        return self._encoder_files

    @functools.cached_property
    def _tokenizer(self) -> Pretrained:
        return Pretrained(self._tokenizer_files)

    @functools.cached_property
    def _encoder(self) -> dict[str, Any]:
        return t5.load(self._encoder_files)

    @functools.cached_property
    def _encoder_digests(self) -> list[str]:
        t5.settings(self._encoder_files)  # A model of another kind is refused before its weights are downloaded.
        files = ("config.json", "model.safetensors")
        return [pretrained.digest(self._encoder_files.file(file)) for file in files]

    @functools.cached_property
    def _scorer(self) -> scores.Scorer | None:
        return scores.Scorer(self.scorer, self.scorer_max_length, self.sample_batch_size) if self.scorer else None

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        """The id of each of the decoder's classes."""
        if self.max_vocabulary and "vocabulary" not in self.info:
            raise elf.ConfigError("task.max_vocabulary counts the training text's tokens. Set this key.", "data.train")
        return np.array(self.info.get("vocabulary") or range(self._tokenizer.size))

    @property
    def _classes(self) -> np.ndarray:
        """The decoder's class for each id, or -1 for an id that it does not decode."""
        classes = np.full(self._tokenizer.size, -1, np.int32)
        classes[self._ids] = np.arange(len(self._ids))
        return classes

    @functools.cached_property
    def _network(self) -> Network:
        encoder = t5.settings(self._encoder_files)
        if self._tokenizer.size > encoder["vocab_size"]:
            problem = f"it has {self._tokenizer.size} ids, and the encoder reads only {encoder['vocab_size']}."
            raise elf.ConfigError(problem, "task.tokenizer")
        depth, width, heads = self.size
        return Network(
            latent=encoder["d_model"],
            vocabulary=len(self._ids),
            depth=depth,
            width=width,
            heads=heads,
            bottleneck=self.bottleneck_dim,
            prefix=(self.num_time_tokens, self.num_self_cond_cfg_tokens, self.num_model_mode_tokens),
            self_conditioned=self.self_cond_prob > 0,
            dropout=self.proj_dropout,
            remat=self.remat,
        )


def _unbatch(batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))
