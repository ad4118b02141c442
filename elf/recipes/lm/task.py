"""The recipe `lm`."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

import elf
from elf.recipes.lm import packing
from elf.recipes.lm.generation import Choice, generate
from elf.recipes.lm.packing import Packing
from elf.recipes.text import corpus, long_text, tokenizers
from elf.recipes.text.head import cross_entropy
from elf.recipes.text.remat import Remat
from elf.recipes.text.transformer import Shape, Transformer


@dataclasses.dataclass(kw_only=True)
class LanguageModel(elf.Task):
    tokenizer: str = "characters"
    """`characters`, `bytes`, or a Hugging Face tokenizer's name or folder."""
    text_key: str = "text"
    """The rows' field that holds the text. Rows without it may hold `input_ids`."""
    context: PositiveInt = 64
    """The tokens in one example."""
    packing: Packing = "windows"
    """How tokens become examples: at random offsets, one after the other, or as whole documents that do not attend to
    each other."""
    layers: PositiveInt = 4
    """The number of blocks."""
    heads: PositiveInt = 4
    """Attention heads in a block."""
    kv_heads: PositiveInt | None = None
    """Heads of keys and values, each shared by a group of `heads`. By default there is one for each."""
    width: PositiveInt = 128
    """Of the residual stream."""
    mlp_width: PositiveInt | None = None
    """By default 4 x `width`, or for SwiGLU two thirds of that, rounded up to a multiple of 64."""
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    """Of the MLP."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    positions: Literal["learned", "rope"] = "learned"
    """A table of positions, or rotary ones."""
    bias: bool = False
    """Gives biases to dense layers and LayerNorms."""
    tied: bool = True
    """Uses the token embedding as the output layer."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """After the embedding and after each half of a block. Fused attention has none of its own."""
    pad_vocabulary: bool = False
    """Rounds the tables' rows up to a multiple of 64, for speed on accelerators and for `mesh.tensor`."""
    scan: bool = False
    """Stacks the blocks' parameters and compiles one block, so that depth costs no compile time."""
    remat: Remat = False
    """Computes each block again in the backward pass, to save memory. `attention` keeps the attention's output, and
    `dots` keeps that and all matrix products."""
    loss_chunk: PositiveInt | None = None
    """Computes the logits for so many positions at a time, to save memory. It must divide `context`."""

    data_options = ("tokenizer", "text_key")
    _prepare_version = 1  # Raise it with any change to what `describe` or `prepare` gives. The cache goes by it alone.
    _kept_on_resume = {"packing": "windows"}

    def __post_init__(self) -> None:
        is_rotary = self.positions == "rope"
        unit = 2 * self.heads if is_rotary else self.heads
        if self.width % unit:
            heads = f"{self.heads} heads of an even width" if is_rotary else f"{self.heads} heads"
            raise elf.ConfigError(f"{self.width} does not split into {heads}. Use a multiple of {unit}.", "width")
        if self.kv_heads and self.heads % self.kv_heads:
            divisors = ", ".join(str(count) for count in range(1, self.heads + 1) if self.heads % count == 0)
            problem = f"{self.kv_heads} does not divide the {self.heads} heads. Use one of {divisors}."
            raise elf.ConfigError(problem, "kv_heads")
        if self.loss_chunk and self.loss_chunk < self.context and self.context % self.loss_chunk:
            raise elf.ConfigError(f"{self.loss_chunk} does not divide the context, {self.context}.", "loss_chunk")

    def describe(self, source: Any) -> dict[str, Any]:
        if self.tokenizer != "characters":
            return {"vocabulary": self._tokenizer.size}
        characters = set() if source.is_one_text else {"\n"}
        for index, text in corpus.documents(source, self.text_key, warns=False):
            if not isinstance(text, str):
                raise elf.ConfigError(f"{source.where(index)} holds ids. Name their tokenizer.", "task.tokenizer")
            characters.update(text)
        return {"vocabulary": len(characters), "characters": "".join(sorted(characters))}

    def prepare(self, source: Any, *, train: bool) -> Any:
        """Yields each document's ids, or those of one text in pieces. A file of tokens is read in place."""
        if source.is_tokens:
            return source
        dtype = np.min_scalar_type(self._tokenizer.size - 1)
        return ({"input_ids": ids} for ids in corpus.stream(source, self._tokenizer, self.text_key, dtype))

    def examples(self, source: Any, *, train: bool) -> Any:
        arguments = source.streams("input_ids"), self.context, self._tokenizer.size
        if self.packing == "documents" and source.is_tokens:
            return packing.Delimited(*arguments, end=self._tokenizer.ending[-1])
        if self.packing == "documents":
            return packing.Documents(*arguments, is_one_text=source.is_one_text)
        if self.packing == "windows" and train:
            return packing.RandomWindows(*arguments)
        return packing.Consecutive(*arguments)

    def init(self, key: jax.Array, batch: dict[str, Any]) -> dict[str, Any]:
        return dict(Transformer(self._shape).init(key, jnp.zeros((1, 1), jnp.int32)))

    def loss(self, variables: dict[str, Any], batch: dict[str, Any], context: elf.Context) -> elf.Output:
        params = variables["params"]
        ids = batch["ids"].astype(jnp.int32)
        if context.train and self.packing == "windows":
            ids = jax.vmap(self._window)(context.row_keys, ids, batch["length"])
        model = Transformer(self._shape)
        starts = batch.get("starts")
        features, _ = model.apply(
            {"params": params},
            ids[:, :-1],
            segments=None if starts is None else jnp.cumsum(starts[:, :-1], 1),
            train=context.train,
            rngs={"dropout": context.key},
        )
        valid = jnp.arange(1, self.context + 1) < batch["length"][:, None]
        if starts is not None:
            valid &= ~starts[:, 1:]  # A document does not predict the next one.
        losses = cross_entropy(params, features, ids[:, 1:], self.loss_chunk)  # type: ignore[arg-type]
        return elf.Output(losses, valid, metrics={"tokens": elf.metrics.Sum(valid)})

    def summarize(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}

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
    ) -> list[str]:
        tokenizer = self._tokenizer
        prompt_ids = tokenizer.encode([prompt or ""])[0].tolist()
        first_ids = prompt_ids or tokenizer.ending or [0]
        ids = np.tile(np.array(first_ids, np.int32), (num_samples, 1))
        choice = Choice(temperature, top_k or tokenizer.size, tokenizer.size)
        generated = generate(self._shape, variables["params"], key, ids, length, choice)
        return [tokenizer.decode(prompt_ids + row) for row in generated.tolist()]

    def _data_corrections(self) -> list[str]:
        if not isinstance(self._tokenizer, tokenizers.Pretrained):
            return []
        return [*self._tokenizer.ending_corrections(), long_text.CORRECTION]

    def _window(self, key: jax.Array, ids: jax.Array, length: jax.Array) -> jax.Array:
        """Returns `context + 1` consecutive ids of a training row, from a random start."""
        start = jax.random.randint(key, (), 0, jnp.maximum(length - self.context, 1))
        return jax.lax.dynamic_slice_in_dim(ids, start, self.context + 1)

    @functools.cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        if self.tokenizer == "characters":
            if "characters" not in self.info:
                raise elf.ConfigError("the characters come from the training text. Set this key.", "data.train")
            return tokenizers.Characters(self.info["characters"])
        if self.tokenizer == "bytes":
            return tokenizers.Bytes()
        if self.tokenizer.lower() in ("char", "chars", "character", "byte"):
            raise elf.ConfigError(f"{self.tokenizer!r} is not valid. Write characters or bytes.", "task.tokenizer")
        return tokenizers.Pretrained(self.tokenizer, "task.tokenizer", shows_special=True)

    @functools.cached_property
    def _shape(self) -> Shape:
        vocabulary = self.info.get("vocabulary") or self._tokenizer.size
        if self.pad_vocabulary:
            vocabulary = 64 * math.ceil(vocabulary / 64)
        default_mlp_width = 64 * math.ceil(self.width / 24) if self.activation == "swiglu" else 4 * self.width
        options = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(Shape)}
        derived = {"vocabulary": vocabulary, "mlp_width": self.mlp_width or default_mlp_width}
        return Shape(**options | derived)  # type: ignore[arg-type]
