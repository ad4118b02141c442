"""The options of the recipe `lm`, their checks, and how a pretrained model sets them."""

import dataclasses
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt

import elf
from elf.recipes.depth import Depth
from elf.recipes.lm.packing import Packing
from elf.recipes.text.huggingface.configs import Reader
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.remat import Remat
from elf.recipes.text.rope import DEFAULT_BASE, RopeScaling
from elf.recipes.text.transformer import Bias

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_USUAL_CONTEXT = 2048
_KEPT_ON_RESUME = ("packing", "pretrained")  # They decide what the run is made from.
_DERIVED = ("kv_heads", "head_width", "mlp_width")
_SHAPE_KEYS = (
    "layers",
    "heads",
    "width",
    *_DERIVED,
    "activation",
    "norm",
    "norm_epsilon",
    "qk_norm",
    "positions",
    "rope_base",
    "bias",
    "tied",
)


class _RemembersKeywords:
    """Records which keywords the caller gave, since a pretrained model sets only the other options.

    The values alone do not tell, because a caller may give an option its default value.
    """

    _keywords: frozenset[str]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        instance = super().__new__(cls)
        instance._keywords = frozenset(keywords) if keywords.get("pretrained") else frozenset()
        return instance


@dataclasses.dataclass(kw_only=True)
class Options(_RemembersKeywords):
    pretrained: str | None = None
    """A Hugging Face model's folder, or its name, which may end in `@revision`. It sets the shape, the tokenizer and
    the first weights."""
    tokenizer: str = "characters"
    """`characters`, `bytes`, or a Hugging Face tokenizer's name or folder."""
    chat_template: str | None = None
    """A chat template's text, or a file that holds it. By default it is the tokenizer's."""
    add_tokens: Sequence[str] = ()
    """New tokens for a Hugging Face tokenizer. Their embeddings are trained, also under LoRA."""
    text_key: str = "text"
    """The rows' field that holds the text, or a chat. Rows without it may hold `input_ids`, `messages`, or a `prompt`
    and a `completion`."""
    context: PositiveInt = 64
    """The tokens in one example. With `pretrained` it is by default 2,048, or the model's limit if that is lower."""
    packing: Packing = "auto"
    """How tokens become examples: at random offsets, one after the other, or as whole documents that do not attend to
    each other. `auto` is `documents` for fine-tuning examples, and else `stream`. With `pretrained` the default is
    `documents`."""
    truncate: bool = False
    """Lets more than 1% of the fine-tuning examples lose their end because they are longer than the context."""
    layers: Depth = 4
    """The number of blocks."""
    heads: PositiveInt = 4
    """Attention heads in a block."""
    kv_heads: PositiveInt | None = None
    """Heads of keys and values, each shared by a group of `heads`. By default there is one for each."""
    width: PositiveInt = 128
    """Of the residual stream."""
    head_width: PositiveInt | None = None
    """By default `width` / `heads`."""
    mlp_width: PositiveInt | None = None
    """By default 4 x `width`, or for SwiGLU two thirds of that, rounded up to a multiple of 64."""
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    """Of the MLP."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_epsilon: _Positive = 1e-5
    """What each norm adds to the variance."""
    qk_norm: bool = False
    """Applies an RMSNorm to each head's queries and keys."""
    positions: Literal["learned", "rope"] = "learned"
    """A table of positions, or rotary ones."""
    rope_base: _Positive = DEFAULT_BASE
    """The base of the rotary frequencies. Hugging Face calls it `rope_theta`."""
    rope_scaling: dict[str, Any] | None = None
    """Llama 3's scaling: `factor`, `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`."""
    bias: Bias = False
    """`true` gives biases to dense layers and LayerNorms, `attention` only to its four projections, and `qkv` to the
    first three of those."""
    tied: bool = True
    """Uses the token embedding as the output layer."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """After the embedding and after each half of a block. Fused attention has none of its own."""
    z_loss: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """In training, adds this times the squared log of the softmax's denominator to the loss. PaLM used 1e-4."""
    pad_vocabulary: bool = False
    """Rounds the tables' rows up to a multiple of 64, for speed on accelerators and for `mesh.tensor`."""
    scan: bool = False
    """Stacks the blocks' parameters and compiles one block, so that depth costs no compile time."""
    remat: Remat = False
    """Computes each block again in the backward pass, to save memory. `attention` keeps the attention's output, and
    `dots` keeps that and all matmuls."""
    loss_chunk: PositiveInt | None = None
    """Computes the logits for this many positions at a time, to save memory. It must divide `context`."""

    def __post_init__(self) -> None:
        self._kept_files = elf.Task.kept_folder()
        if self.pretrained:
            self._adopt(PretrainedModel(self.pretrained, "pretrained", self._kept_files))
        self._check_new_tokens()
        self._check_heads()
        self._check_rope()
        if self.loss_chunk and self.loss_chunk < self.context and self.context % self.loss_chunk:
            raise elf.ConfigError(f"{self.loss_chunk} does not divide the context, {self.context}.", "loss_chunk")

    @classmethod
    def resolve_options(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns what a resume keeps, and what a pretrained model sets in place of the defaults."""
        kept = {name: stored[name] for name in _KEPT_ON_RESUME if name in stored} if stored else {}
        if "packing" in given.keys() & kept.keys() and given["packing"] != kept["packing"]:
            warnings.warn(
                f"task.packing is {given['packing']!r}, but this run began with {kept['packing']!r} and keeps that. "
                "To change it, use a new workdir with init.from set to this one.",
                elf.ElfWarning,
                stacklevel=1,
            )
        name = kept.get("pretrained", given.get("pretrained", cls.pretrained))
        if not name:
            return kept
        model = PretrainedModel(name, "pretrained", elf.Task.kept_folder())
        implied = _shape_options(model) | _other_defaults(model)
        left_open = [key for key in implied if key not in given and getattr(cls, key) == getattr(Options, key)]
        return {key: implied[key] for key in left_open} | kept

    def _adopt(self, model: PretrainedModel) -> None:
        """Takes the model's shape, and its other defaults for the options that the caller did not write."""
        names = [field.name for field in dataclasses.fields(Options)]
        written = {name for name in names if name in self._keywords or getattr(self, name) != getattr(Options, name)}
        shape = _shape_options(model)
        self._check_agrees(shape, written, model.name)
        for name, value in (shape | _other_defaults(model)).items():
            if name in shape or name not in written:
                setattr(self, name, value)
        self._check_context(model)
        if self.tokenizer in ("characters", "bytes"):
            problem = f"{self.tokenizer} is not the tokenizer that {model.name} was trained with. Remove this key."
            raise elf.ConfigError(problem, "tokenizer")
        if model.config.get("auto_map"):
            warnings.warn(
                f"task.pretrained: {model.name} names code of its own in auto_map. That is never run: "
                f"it is read as a plain {model.config['model_type']} model.",
                elf.ElfWarning,
                stacklevel=1,
            )

    def _check_agrees(self, shape: Mapping[str, Any], written: Collection[str], model: str) -> None:
        for name, value in shape.items():
            given = getattr(self, name)
            if name == "rope_scaling" and given:
                given = RopeScaling.parse(given, name)._asdict()
            if name in written and given != value and not (name in _DERIVED and given is None):
                problem = f"it is {json.dumps(given)}, but {model} has {json.dumps(value)}. Remove this key."
                raise elf.ConfigError(problem, name)

    def _check_context(self, model: PretrainedModel) -> None:
        limit, window = Reader.of(model).shape().context, Reader.of(model).sliding_window()
        if self.context > limit:
            raise elf.ConfigError(f"{self.context} is too long for {model.name}. Use at most {limit}.", "context")
        if window and self.context > window:
            raise elf.ConfigError(
                f"{self.context} is longer than the sliding_window of {model.name}, and a sliding window is not "
                f"implemented. Use at most {window}.",
                "context",
            )

    def _check_new_tokens(self) -> None:
        if self.add_tokens and self.tokenizer in ("characters", "bytes"):
            raise elf.ConfigError(f"{self.tokenizer} takes no new tokens. Set task.tokenizer.", "add_tokens")
        if isinstance(self.add_tokens, str) or not all(self.add_tokens):
            raise elf.ConfigError("it must be a list of texts, none of which is empty.", "add_tokens")

    def _check_heads(self) -> None:
        is_rotary = self.positions == "rope"
        unit = 2 * self.heads if is_rotary else self.heads
        if not self.head_width and self.width % unit:
            heads = f"{self.heads} heads of an even width" if is_rotary else f"{self.heads} heads"
            raise elf.ConfigError(f"{self.width} does not split into {heads}. Use a multiple of {unit}.", "width")
        if self.head_width and is_rotary and self.head_width % 2:
            raise elf.ConfigError(f"{self.head_width} is odd, and rotary positions need pairs.", "head_width")
        if self.kv_heads and self.heads % self.kv_heads:
            divisors = ", ".join(str(count) for count in range(1, self.heads + 1) if self.heads % count == 0)
            problem = f"{self.kv_heads} does not divide the {self.heads} heads. Use one of {divisors}."
            raise elf.ConfigError(problem, "kv_heads")

    def _check_rope(self) -> None:
        if self.rope_scaling:
            RopeScaling.parse(self.rope_scaling, "rope_scaling")
        for name in ("rope_base", "rope_scaling"):
            if self.positions != "rope" and getattr(self, name) != getattr(Options, name):
                raise elf.ConfigError("it does nothing with learned positions. Set task.positions to rope.", name)


def _shape_options(model: PretrainedModel) -> dict[str, Any]:
    shape = Reader.of(model).shape()
    scaling = shape.rope_scaling._asdict() if shape.rope_scaling else None
    return {name: getattr(shape, name) for name in _SHAPE_KEYS} | {"rope_scaling": scaling, "pad_vocabulary": False}


def _other_defaults(model: PretrainedModel) -> dict[str, Any]:
    context = min(_USUAL_CONTEXT, Reader.of(model).shape().context)
    return {"tokenizer": model.name, "context": context, "packing": "documents"}
