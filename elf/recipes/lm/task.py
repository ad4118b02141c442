"""The recipe `lm`."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from pydantic import Field, NonNegativeFloat, PositiveInt

import elf
from elf.recipes.lm import documents, export, marks, packing, sparse_head
from elf.recipes.lm.generation import Choice, generate
from elf.recipes.lm.options import Options
from elf.recipes.lm.rows import RowReader
from elf.recipes.text import head, tokenizers
from elf.recipes.text.chat import ChatTemplate
from elf.recipes.text.huggingface.model import PretrainedModel
from elf.recipes.text.huggingface.weights import Weights
from elf.recipes.text.rope import RopeScaling
from elf.recipes.text.transformer import Shape, Transformer, with_factors_apart


@dataclasses.dataclass(kw_only=True)
class LanguageModel(Options, elf.Task):
    """The causal language model that `task.name: lm` trains.

    Its keyword arguments are the other keys of that `task` section. A subclass can override `loss`, and build its own
    from `token_losses`.
    """

    _kept_on_resume = {"packing": "windows", "pretrained": None}

    def cache_key(self) -> Any:
        """No library's version is in it. A corpus takes days to tokenise, and its cache must serve any machine."""
        return {
            "version": 2,  # Raise it with any change to what the helpers of `describe` or `prepare` give.
            "tokenizer": self._tokenizer_identity,
            "is_pretrained": bool(self.pretrained),  # Only then does a text get the tokenizer's beginning.
            "text_key": self.text_key,
        }

    def describe(self, source: Any) -> dict[str, Any]:
        if self.tokenizer != "characters":
            return {"vocabulary": self._tokenizer.size}
        characters = set() if source.is_one_text else {"\n"}
        for index, text in self._rows(source).texts():
            if not isinstance(text, str):
                raise elf.ConfigError(f"{source.where(index)} holds ids. Name their tokenizer.", "task.tokenizer")
            characters.update(text)
        return {"vocabulary": len(characters), "characters": "".join(sorted(characters))}

    def prepare(self, source: Any, *, train: bool) -> Any:
        """Yields each document's ids, or those of one text in pieces. A file of tokens is read in place."""
        return source if source.is_tokens else self._rows(source).prepared(self._tokenizer, self._beginning)

    def examples(self, source: Any, *, train: bool) -> Any:
        streams = source.streams("input_ids")
        mark_streams = [] if source.is_one_text else marks.streams_of(source)
        arguments = streams, self.context, self._vocabulary_in_use, self._tokenizer
        if self.packing == "documents" and source.is_tokens:
            return packing.Delimited(*arguments, end=self._tokenizer.ending[-1])
        if self.packing == "documents":
            return documents.Documents(*arguments, mark_streams, is_one_text=source.is_one_text)
        marks.warn_if_ignored(streams, mark_streams, self.packing)
        if self.packing == "windows" and train:
            return packing.RandomWindows(*arguments)
        return packing.Consecutive(*arguments)

    def init(self, key: jax.Array, batch: dict[str, Any]) -> dict[str, Any]:
        if not self._base:
            return dict(Transformer(self._shape).init(key, jnp.zeros((1, 1), jnp.int32)))
        unread = Weights(self._base.name, self._base.key, self._shape).unread()
        # A run traces this call, and reads the arrays only if it is new.
        return unread if isinstance(key, jax.core.Tracer) else jax.tree.map(np.asarray, unread)

    def loss(self, variables: dict[str, Any], batch: dict[str, Any], context: elf.Context) -> elf.Output:
        ids = batch["ids"].astype(jnp.int32)
        if context.train and self.packing == "windows":
            ids = jax.vmap(self._window)(context.row_keys, ids, batch["length"])
        segments = jnp.cumsum(batch["starts"][:, :-1], 1) if "starts" in batch else None
        params = variables["params"]
        features = self._features(params, ids[:, :-1], segments, context)
        valid = jnp.arange(1, self.context + 1) < batch["length"][:, None]
        if "trained" in batch:
            valid &= batch["trained"][:, 1:]
        targets = ids[:, 1:]
        if "trained" in batch and sparse_head.is_suited(features):
            losses, normalizers = sparse_head.losses_and_normalizers(params, features, targets, valid, self.loss_chunk)
        else:
            losses, normalizers = head.losses_and_normalizers(params, features, targets, self.loss_chunk)
        metrics: dict[str, Any] = {"tokens": elf.metrics.Sum(valid)}
        if self.z_loss and context.train:
            metrics["z_loss"] = self.z_loss * normalizers**2
            losses += metrics["z_loss"]
        return elf.Output(losses, valid, metrics=metrics)

    def token_losses(self, variables: dict[str, Any], ids: jax.Array, context: elf.Context | None = None) -> jax.Array:
        """Returns the cross-entropy of each token after the first, given those before it, as an array `[B, T - 1]`.

        - `variables` holds the `params` to use.
        - `ids` is an array `[B, T]` of token ids. `T` is at least 2, and at most one more than `task.context`.
        - `context` is the `elf.Context` that `loss` was given. Dropout is on only with that of a training step.
        """
        if not 2 <= ids.shape[1] <= self.context + 1:
            problem = f"token_losses got rows of {ids.shape[1]} ids, and takes from 2 to {self.context + 1}."
            raise elf.ConfigError(problem, "task.context")
        params, ids = linen.unbox(variables["params"]), jnp.asarray(ids, jnp.int32)
        features = self._features(params, ids[:, :-1], None, context)
        return head.cross_entropy(params, features, ids[:, 1:], self.loss_chunk)

    def summarize(self, means: Mapping[str, float]) -> dict[str, float]:
        cross_entropy = means["loss"] - means.get("z_loss", 0)
        return {"perplexity": math.exp(min(cross_entropy, 700))}  # Much more would overflow a float.

    def sample(
        self,
        variables: dict[str, Any],
        key: jax.Array,
        *,
        num_samples: int,
        prompt: str | None = None,
        length: PositiveInt = 256,
        temperature: NonNegativeFloat = 1.0,
        top_k: PositiveInt | None = None,
        top_p: Annotated[float, Field(gt=0, le=1)] = 1.0,
        chat: bool | None = None,
    ) -> list[str]:
        """Returns `num_samples` texts. Each is the prompt with what follows it, or for a chat only the reply.

        - `variables` holds the `params` to use, and `key` seeds the random draws.
        - `prompt` is the text to continue, or for a chat the user's message.
        - `length` is the most tokens to generate for each text.
        - `temperature` divides the logits. With 0, the most likely token is always taken.
        - `top_k` draws only from that many of the most likely tokens.
        - `top_p` draws only from the fewest tokens whose probabilities add up to it.
        - `chat` puts the prompt through the tokenizer's chat template. By default that is done if there is a prompt,
          and the model is a pretrained one that has a template.
        """
        tokenizer = self._tokenizer
        is_chat = bool(prompt and self._base and self._template) if chat is None else chat
        text = self._chat_prompt(prompt) if is_chat else prompt or ""
        prompt_ids = tokenizer.encode([text])[0].tolist()
        first_ids = prompt_ids if is_chat else self._beginning + prompt_ids
        if not first_ids:  # The model needs some token to start from.
            first_ids = tokenizer.ending or [0]
        ids = np.tile(np.array(first_ids, np.int32), (num_samples, 1))
        size = self._vocabulary_in_use
        choice = Choice(temperature, top_k or size, top_p, size, self._end_ids(is_chat=is_chat))
        generated = generate(self._shape, linen.unbox(variables["params"]), key, ids, length, choice)
        return [tokenizer.decode(row if is_chat else prompt_ids + row) for row in generated]

    def _files_to_keep(self) -> dict[str, Path]:
        if not (self._base and self._tokenizer_source):
            return {}
        return self._base.files_to_keep() | self._tokenizer_source.files_to_keep()

    def _huggingface_files(self, params: Mapping[str, np.ndarray]) -> export.Files:
        base = self._base
        source = self._tokenizer_source
        if base and base is source:
            files = export.copied_tokenizer(base)
        else:
            files = export.tokenizer_files(self._tokenizer, source)
        if base:
            return files | export.tuned_model_files(self._shape, params, base)
        return files | export.new_model_files(self._shape, params, self._tokenizer, source)

    def _peft_files(self, params: Mapping[str, Any], frozen: Collection[str]) -> export.Files:
        if not self._base:
            problem = "an adapter is loaded onto a pretrained model, and this run has none. Use --format=huggingface."
            raise elf.ConfigError(problem, "task.pretrained")
        adapter = export.adapter_files(self._shape, params, frozen, self._base)
        return export.tokenizer_files(self._tokenizer, self._tokenizer_source) | adapter

    def _features(self, params: Any, ids: jax.Array, segments: jax.Array | None, context: elf.Context | None) -> Any:
        features, _ = Transformer(self._shape).apply(
            with_factors_apart(params),
            ids,
            segments=segments,
            train=bool(context and context.train),
            rngs={"dropout": context.key} if context else None,
        )
        return features

    def _window(self, key: jax.Array, ids: jax.Array, length: jax.Array) -> jax.Array:
        """Returns `context + 1` consecutive ids of a training row, from a random start."""
        start = jax.random.randint(key, (), 0, jnp.maximum(length - self.context, 1))
        return jax.lax.dynamic_slice_in_dim(ids, start, self.context + 1)

    def _rows(self, source: Any) -> RowReader:
        return RowReader(source, self.text_key, lambda: self._template)

    def _chat_prompt(self, prompt: str | None) -> str:
        if not self._template:
            raise elf.ConfigError(f"--chat needs a chat template, and the tokenizer {self.tokenizer} has none.")
        try:
            return self._template.render([{"role": "user", "content": prompt or ""}], prompts_reply=True)
        except ValueError as error:
            raise elf.ConfigError(f"the prompt cannot be used: {error}. --chat=false gives it as plain text.") from None

    def _end_ids(self, *, is_chat: bool) -> tuple[int, ...]:
        """Returns the ids at which a sample ends.

        There are none for a model that has read only one stream of text, or whose documents end in a newline.
        """
        has_learned_to_end = self._base or (self._tokenizer_source and self.packing == "documents")
        if not (has_learned_to_end or is_chat):
            return ()
        ends = set(self._tokenizer.ending[-1:])
        if self._base:
            ends |= self._base.end_ids()
        if is_chat and self._template:  # A base model's own end token need not be the one that ends a turn.
            after_reply = self._tokenizer.encode([self._template.after_reply()])[0].tolist()
            special_ids = [token for token in after_reply if token in self._tokenizer.special_ids]
            if special_ids:
                ends.add(special_ids[0])
        return tuple(sorted(ends))

    @functools.cached_property
    def _base(self) -> PretrainedModel | None:
        """The pretrained model that the run starts from, if there is one."""
        return PretrainedModel(self.pretrained, "task.pretrained", self._kept_files) if self.pretrained else None

    @functools.cached_property
    def _tokenizer_source(self) -> PretrainedModel | None:
        """The model whose files hold the tokenizer. It is None for characters and bytes."""
        if self.tokenizer == self.pretrained:
            return self._base
        if self.tokenizer.lower() in ("char", "chars", "character", "byte"):
            raise elf.ConfigError(f"{self.tokenizer!r} is not valid. Write characters or bytes.", "task.tokenizer")
        if self.tokenizer in ("characters", "bytes"):
            return None
        return PretrainedModel(self.tokenizer, "task.tokenizer", self._kept_files)

    @functools.cached_property
    def _tokenizer_identity(self) -> object:
        """What the cache knows the tokenizer by. A run's own copy of the files must count as the original does."""
        source = self._tokenizer_source
        return tokenizers.digests(source.location, source.key) if source else self.tokenizer

    @functools.cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        if source := self._tokenizer_source:
            tokenizer = tokenizers.Pretrained(source.location, source.key, shows_special=True)
            if self._base and source is not self._base and "tokenizer.json" in self._base.files:
                tokenizer.check_can_replace(tokenizers.Pretrained(self._base.location, self._base.key))
            return tokenizer
        if self.tokenizer == "bytes":
            return tokenizers.Bytes()
        if "characters" not in self.info:
            raise elf.ConfigError("the characters come from the training text. Set this key.", "data.train")
        return tokenizers.Characters(self.info["characters"])

    @functools.cached_property
    def _template(self) -> ChatTemplate | None:
        source = self._tokenizer_source
        return ChatTemplate.find(source.location, source.key) if source else None

    @property
    def _beginning(self) -> list[int]:
        """The ids that a pretrained model has seen before each text."""
        return self._tokenizer.beginning if self._base and isinstance(self._tokenizer, tokenizers.Pretrained) else []

    @property
    def _vocabulary_in_use(self) -> int:
        """The number of ids that both the tokenizer and the model's tables have. Either may have more."""
        return min(self._tokenizer.size, self._shape.vocabulary)

    @functools.cached_property
    def _shape(self) -> Shape:
        default_mlp_width = 64 * math.ceil(self.width / 24) if self.activation == "swiglu" else 4 * self.width
        options: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(Shape)}
        options["mlp_width"] = self.mlp_width or default_mlp_width
        if self.rope_scaling:
            options["rope_scaling"] = RopeScaling.parse(self.rope_scaling, "task.rope_scaling")
        if self._base:
            whole = self._base.reader.shape()
            options.update(vocabulary=whole.vocabulary, max_positions=whole.context)
        else:
            vocabulary = self.info.get("vocabulary") or self._tokenizer.size
            options["vocabulary"] = 64 * math.ceil(vocabulary / 64) if self.pad_vocabulary else vocabulary
        return Shape(**options)
