"""A causal language model."""

from elf.recipes.lm.task import LanguageModel

__all__ = ["LanguageModel"]
