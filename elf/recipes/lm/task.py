"""The recipe `lm`."""

import dataclasses
import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from pydantic import Field, NonNegativeFloat, PositiveInt

import elf
from elf.recipes.lm import documents, marks, packing, sparse_head
from elf.recipes.lm.export import Exporter, Files
from elf.recipes.lm.generation import Choice, generate
from elf.recipes.lm.options import Options
from elf.recipes.lm.rows import RowReader
from elf.recipes.lm.tokens import TextFiles, Tokens
from elf.recipes.text import head
from elf.recipes.text.huggingface.configs import Reader
from elf.recipes.text.huggingface.weights import VOCABULARY_AXES, Weights
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.rope import RopeScaling
from elf.recipes.text.transformer import Shape, Transformer, with_factors_apart

_EXAMPLES_LOOKED_AT = 512


@dataclasses.dataclass(kw_only=True)
class LanguageModel(Options, elf.Task):
    """The causal language model that `task.name: lm` trains.

    Its keyword arguments are the other keys of that `task` section. A subclass can override `loss`, and build its own
    from `token_losses`.
    """

    def cache_key(self) -> Any:
        """No library's version is in it. A corpus takes days to tokenise, and its cache must serve any machine."""
        return {
            "version": 3,  # Raise it with any change to what the helpers of `describe` or `prepare` give.
            "tokenizer": self._text_files.identity,
            "is_pretrained": bool(self.pretrained),  # Only then does a text get the tokenizer's beginning.
            "text_key": self.text_key,
        }

    def describe(self, source: Any) -> dict[str, Any]:
        # A mixture's sources must all be packed alike.
        info = {"has_marks": True} if any(self._rows(part).starts_with_marks() for part in source.mixed) else {}
        if self.tokenizer != "characters":
            return info | {"vocabulary": self._tokens.tokenizer.size}
        characters = set() if source.is_one_text else {"\n"}
        for index, text in self._rows(source).texts():
            if text is None:
                raise elf.ConfigError(f"{source.where(index)} holds ids. Name their tokenizer.", "task.tokenizer")
            characters.update(text)
        return info | {"vocabulary": len(characters), "characters": "".join(sorted(characters))}

    def prepare(self, source: Any, *, train: bool) -> Any:
        """Yields each document's ids, or those of one text in pieces. A file of tokens is read in place."""
        if source.is_tokens:
            return source
        return self._rows(source).prepared(self._tokens.tokenizer, self._tokens.beginning)

    def examples(self, source: Any, *, train: bool) -> Any:
        streams, mark_streams = source.streams("input_ids"), marks.streams_of(source)
        tokenizer = self._tokens.tokenizer
        arguments = streams, self.context, self._vocabulary_in_use, tokenizer
        if self._packs_documents and source.is_tokens:
            return packing.Delimited(*arguments, end=tokenizer.ending[-1])
        marked_row = None if self._packs_documents else marks.first_partly_trained(streams, mark_streams)
        if marked_row and self.packing != "auto":
            raise elf.ConfigError(
                f"{marked_row} keeps some tokens out of the loss, and with task.packing: {self.packing} every token "
                "would be trained on, prompts too. Set it to documents, in a new workdir if this run has begun."
            )
        if marked_row or self._packs_documents:
            return documents.Documents(*arguments, mark_streams, is_one_text=source.is_one_text, truncate=self.truncate)
        if self.packing == "windows" and train:
            return packing.RandomWindows(*arguments)
        return packing.Consecutive(*arguments)

    def init(self, key: jax.Array, batch: dict[str, Any]) -> dict[str, Any]:
        if not self._base:
            return dict(Transformer(self._shape).init(key, jnp.zeros((1, 1), jnp.int32)))
        unread = Weights(self._base, self._shape).unread()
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
        - `prompt` is the text to continue, or for a chat the user's message. It must fit the model's context.
        - `length` is the most tokens to generate for each text.
        - `temperature` divides the logits. With 0, the most likely token is always taken.
        - `top_k` draws only from that many of the most likely tokens.
        - `top_p` draws only from the fewest tokens whose probabilities add up to it.
        - `chat` puts the prompt through the tokenizer's chat template. By default that is done if there is a prompt,
          and the model is a pretrained one that has a template, or `chat_template` is set.
        """
        if not isinstance(prompt, str | None):
            raise elf.ConfigError(f"it is {prompt!r:.80}, and must be one text.", "prompt")
        tokens = self._tokens
        is_chat = bool(prompt and (self._base or self.chat_template) and tokens.template) if chat is None else chat
        first_ids, shown_ids = tokens.prompt_ids(prompt or "", is_chat=is_chat)
        limit = self._longest_context
        if len(first_ids) > limit:
            raise elf.ConfigError(f"it has {len(first_ids):,} tokens, and the model reads at most {limit:,}.", "prompt")

        # A model that has read only one stream of text, or whose documents end in a newline, has not learned to end.
        can_end = is_chat or self._base or (tokens.pretrained and self._packs_documents)
        end_ids = tuple(tokens.end_ids(of_turns=is_chat)) if can_end else ()
        size = self._vocabulary_in_use
        choice = Choice(temperature, top_k or size, top_p, size, end_ids)
        ids = np.tile(np.array(first_ids, np.int32), (num_samples, 1))
        shape = dataclasses.replace(self._shape, context=limit)
        generated = generate(shape, linen.unbox(variables["params"]), key, ids, length, choice)
        return [tokens.tokenizer.decode(shown_ids + row) for row in generated]

    def export(self, format: str, params: Mapping[str, Any], frozen: Collection[str]) -> Files:
        """Returns the files of a folder for transformers, or for peft. See `Task.export`."""
        if type(self).token_losses is not LanguageModel.token_losses:
            raise elf.ConfigError(
                f"{type(self).__name__} has its own `token_losses`, which an export would not compute."
            )
        exporter = Exporter(self._shape, self._tokens, params)
        return exporter.adapter(frozen) if format == "peft" else exporter.model()

    def files_to_keep(self) -> dict[str, Path | bytes]:
        return self._text_files.to_keep()

    def config_section(self) -> dict[str, Any] | None:
        if type(self) is not LanguageModel:
            return None
        return json.loads(json.dumps({"name": "lm", **dataclasses.asdict(self)}, default=str))

    def untrained_rows(self, examples: Sequence[Any], *, reads_weights: bool) -> dict[str, tuple[int, list[int]]]:
        tokenizer = self._tokens.pretrained
        if not (self._base and tokenizer):
            return {}
        stored = Reader.of(self._base).shape().vocabulary
        new = {*self._tokens.declared_ids(), *range(stored, self._shape.vocabulary)}
        used = _ids_in(examples) & tokenizer.added_tokens.keys()
        if self.info.get("has_marks") and self._tokens.is_template_borrowed:
            new |= used - {*self._base.end_ids(), *self._tokens.beginning}
        if reads_weights and used - new:
            unused = [*tokenizer.added_tokens, *range(tokenizer.size, stored)]
            new |= Weights(self._base, self._shape).untrained(used - new, unused)
        tables = ["tokens/embedding"] if self.tied else VOCABULARY_AXES
        return {name: (VOCABULARY_AXES[name], sorted(new)) for name in tables if new}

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
        return RowReader(source, self.text_key, lambda: self._tokens.reply_finder)

    @property
    def _packs_documents(self) -> bool:
        return self.packing == "documents" or (self.packing == "auto" and "has_marks" in self.info)

    @functools.cached_property
    def _base(self) -> PretrainedModel | None:
        """The pretrained model that the run starts from, if there is one."""
        return PretrainedModel(self.pretrained, "task.pretrained", self._kept_files) if self.pretrained else None

    @functools.cached_property
    def _text_files(self) -> TextFiles:
        return TextFiles(self.tokenizer, self.chat_template, self.add_tokens, self._base, self._kept_files)

    @functools.cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self._text_files, lambda: self.info.get("characters"))

    @property
    def _vocabulary_in_use(self) -> int:
        """The number of ids that both the tokenizer and the model's tables have. Either may have more."""
        return min(self._tokens.tokenizer.size, self._shape.vocabulary)

    @property
    def _longest_context(self) -> int:
        """A pretrained model can read more than the examples that it is tuned on."""
        if not self._base:
            return self.context
        reader = Reader.of(self._base)
        return min(reader.shape().context, reader.sliding_window() or reader.shape().context)

    @functools.cached_property
    def _shape(self) -> Shape:
        default_mlp_width = 64 * math.ceil(self.width / 24) if self.activation == "swiglu" else 4 * self.width
        options: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(Shape)}
        options["mlp_width"] = self.mlp_width or default_mlp_width
        if self.rope_scaling:
            options["rope_scaling"] = RopeScaling.parse(self.rope_scaling, "task.rope_scaling")
        if self._base:
            whole = Reader.of(self._base).shape()
            has_other_tokenizer = self.add_tokens or self.tokenizer != self.pretrained
            has_new_tokens = has_other_tokenizer and max(self._tokens.ids_needed(), default=0) >= whole.vocabulary
            options["vocabulary"] = self._tokens.tokenizer.size if has_new_tokens else whole.vocabulary
            options["max_positions"] = whole.context
        else:
            vocabulary = self.info.get("vocabulary") or self._tokens.tokenizer.size
            options["vocabulary"] = 64 * math.ceil(vocabulary / 64) if self.pad_vocabulary else vocabulary
        return Shape(**options)


def _ids_in(sources: Sequence[Any]) -> set[int]:
    """Returns the ids in some examples from all over these sources."""
    found: set[int] = set()
    for source in sources:
        for index in range(0, len(source), math.ceil(len(source) / _EXAMPLES_LOOKED_AT)):
            example = source[index]
            found.update(np.unique(np.ravel(example.get("ids", ()))[: example.get("length")]).tolist())
    return found
