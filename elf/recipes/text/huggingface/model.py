"""A pretrained model, by its name on the hub or its folder, and the small files that a run keeps of it."""

import concurrent.futures
import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from elf.recipes.text import pretrained
from elf.recipes.text.huggingface.configs import Reader

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tokenizer.json",
)


@dataclasses.dataclass(frozen=True)
class PretrainedModel:
    name: str
    key: str
    """The option that named it."""
    kept: Path | None = None
    """The folder in which a stored run keeps the files of its models."""

    @functools.cached_property
    def location(self) -> str:
        """The name or folder from which the small files are read. A run's own copy comes first."""
        folder = self.kept / self._kept_name if self.kept else None
        return str(folder) if folder and folder.is_dir() else self.name

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return pretrained.read_json(pretrained.fetch(self.location, CONFIG, self.key), self.key)

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        return pretrained.optional_json(self.location, TOKENIZER_CONFIG, self.key)

    @property
    def reader(self) -> Reader:
        return Reader(self.config, self.name, self.key)

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        """All that the model has of a config and a tokenizer, by file name."""
        names = (GENERATION_CONFIG, *TOKENIZER_FILES, CONFIG)
        with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:  # Without a network, each has to time out.
            paths = pool.map(functools.partial(pretrained.find, self.location), names)
        return {name: path for name, path in zip(names, paths, strict=True) if path}

    def files_to_keep(self) -> dict[str, Path]:
        return {f"{self._kept_name}/{name}": path for name, path in self.files.items()}

    def end_ids(self) -> set[int]:
        """Returns the ids at which the model's own configs stop generating."""
        end_ids = set()
        for name in (CONFIG, GENERATION_CONFIG):
            if name in self.files:
                given = pretrained.read_json(self.files[name], self.key).get("eos_token_id")
                candidates = given if isinstance(given, list) else [given]
                end_ids |= {end for end in candidates if type(end) is int}
        return end_ids

    @property
    def _kept_name(self) -> str:
        readable = re.sub(r"[^\w-]", "", Path(self.name).name, flags=re.ASCII)[:64]
        return f"{readable}-{hashlib.sha256(self.name.encode()).hexdigest()[:8]}"
