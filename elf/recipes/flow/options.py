"""The options of the recipe `flow`. They have ELF's names, and their defaults are the published settings."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal

import pydantic
from pydantic import Field, FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

import elf
from elf.recipes.depth import Depth
from elf.recipes.text.remat import Remat

Probability = Annotated[float, Field(ge=0, le=1)]
TimeLaw = Literal["logit_normal", "uniform"]
SIZES = {"ELF-B": (12, 768, 12), "ELF-M": (24, 1056, 16), "ELF-L": (32, 1280, 16)}  # depth, width, heads


class Sampler(pydantic.BaseModel, extra="forbid", frozen=True):
    method: Literal["ode", "sde"] = "ode"
    """`sde` adds fresh noise before each step but the last."""
    steps: PositiveInt = 50
    """How many steps lead from noise to text."""
    gamma: NonNegativeFloat = 0.0
    """How much noise `sde` adds."""
    guidance: FiniteFloat = 1.0
    """Toward the condition. Any value but 1 doubles the cost, and needs `label_drop_prob` in training."""
    self_guidance: FiniteFloat = 1.0
    """Toward the self-conditioned estimate."""
    time_schedule: TimeLaw = "logit_normal"
    """Even steps, or sorted draws of the training times."""


@dataclasses.dataclass(kw_only=True)
class Options:
    max_length: PositiveInt = 128
    """The tokens in a row: the condition, then the target, then padding."""
    max_input_length: PositiveInt | None = None
    """The most tokens that a condition keeps."""
    truncate: bool = False
    """Lets more than 1% of the targets lose their end because their row is longer than `max_length`."""
    pad_token: Literal["auto", "pad", "eos"] = "auto"
    """With `eos` the padding is learnt, which is how an output comes to end. `auto` is `eos` for data with
    conditions, and else `pad`."""
    encoder: str = "google-t5/t5-small"
    """A T5 v1.0 model's name or folder."""
    tokenizer: str | None = None
    """By default the encoder's."""
    latent_mean: FiniteFloat = 0.0
    """Subtracted from the encoder's output."""
    latent_std: PositiveFloat = 0.2
    """Divides the encoder's output."""
    cache_latents: bool = False
    """Encodes each row once, into 1 KB a token of cache. For small corpora, where the encoder is most of the work."""
    max_vocabulary: Annotated[int, Field(ge=3)] | None = None
    """Decodes only this many of the training text's most frequent tokens. Others get no decoder loss."""

    model: Literal["ELF-B", "ELF-M", "ELF-L"] = "ELF-B"
    """The network's size."""
    depth: Depth | None = None
    """Blocks, in place of the size's."""
    width: PositiveInt | None = None
    """In place of the size's."""
    heads: PositiveInt | None = None
    """In place of the size's."""
    bottleneck_dim: PositiveInt = 128
    """The width that latents pass through on their way in."""
    num_time_tokens: PositiveInt = 4
    """Prefix tokens that carry the time."""
    num_self_cond_cfg_tokens: NonNegativeInt = 4
    """Prefix tokens that carry the self-guidance scale. With none, that guidance is not learnt."""
    num_model_mode_tokens: NonNegativeInt = 4
    """Prefix tokens that tell decoding from denoising."""
    proj_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """In the middle half of the blocks."""
    remat: Remat = False
    """Computes each block again in the backward pass, to save memory. `attention` keeps the attention's output, and
    `dots` keeps that and all matmuls."""

    time_schedule: TimeLaw = "logit_normal"
    """The law of the time t, where 0 is noise and 1 is data."""
    denoiser_p_mean: FiniteFloat = -1.5
    """The mean of t's logit."""
    denoiser_p_std: NonNegativeFloat = 0.8
    """The deviation of t's logit."""
    denoiser_noise_scale: PositiveFloat = 2.0
    """The deviation of the noise at t = 0."""
    t_eps: PositiveFloat = 0.05
    """The floor of 1 - t in a velocity."""
    decoder_prob: Probability = 0.2
    """The decoder's share of the loss."""
    decoder_p_mean: FiniteFloat = 0.8
    """The mean logit of the share of a token's latent that the decoder sees."""
    decoder_p_std: NonNegativeFloat = 0.8
    """The deviation of that logit."""
    decoder_noise_scale: NonNegativeFloat = 5.0
    """The deviation of the noise that the decoder sees."""
    label_drop_prob: Probability = 0.0
    """How often a row trains without its condition."""
    self_cond_prob: Probability = 0.5
    """How often the denoiser is given its own first estimate. At 0 the network has no input for it."""
    self_cond_cfg_min: PositiveFloat = 0.5
    """The least self-guidance scale in training."""
    self_cond_cfg_max: PositiveFloat = 5.0
    """The greatest."""
    row_group: Annotated[int, Field(ge=2)] = 8
    """How many consecutive rows are split between the two losses. Each device's micro-batch is a multiple of it."""

    samplers: Sequence[Sampler] = ()
    """Each is scored. The first, or the default one, also serves `elf sample`."""
    num_samples: NonNegativeInt = 100
    """How many texts each sampler makes in an evaluation. 0 for none."""
    sample_batch_size: PositiveInt = 32
    """How many are made, or scored, at a time."""
    scorer: str | None = "openai-community/gpt2-large"
    """The GPT-2 model, by name or folder, that gives an unconditional model's Gen-PPL. null for none."""
    scorer_max_length: PositiveInt = 1024
    """The most tokens of a sample that it scores."""

    def __post_init__(self) -> None:
        self._kept_files = elf.Task.kept_folder()
        _, width, heads = self.size
        if width % (2 * heads):
            raise elf.ConfigError(f"{width} does not split into {heads} heads of an even width.", "width")
        if self.max_input_length and self.max_input_length >= self.max_length:
            problem = f"{self.max_input_length} leaves no room for a target in max_length, {self.max_length}."
            raise elf.ConfigError(problem, "max_input_length")
        if self.self_cond_cfg_min > self.self_cond_cfg_max:
            problem = f"{self.self_cond_cfg_min} is above self_cond_cfg_max, {self.self_cond_cfg_max}."
            raise elf.ConfigError(problem, "self_cond_cfg_min")

    @property
    def size(self) -> tuple[int, int, int]:
        """The network's depth, width and number of heads."""
        depth, width, heads = SIZES[self.model]
        return self.depth or depth, self.width or width, self.heads or heads
