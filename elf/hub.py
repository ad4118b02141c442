"""A model's files, in a folder or on the Hugging Face hub. All files of one model come from one commit."""

import contextlib
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

from elf.errors import ConfigError, MachineError, first_line

_IN_EVERY_MODEL = ("config.json", "tokenizer.json", "model.safetensors")  # A model has at least one of these.


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    """A folder, or a name on the hub. The name may end in `@revision`, which is a branch, a tag or a commit."""
    key: str = ""
    """The config key that named it."""

    @functools.cached_property
    def is_folder(self) -> bool:
        return Path(self.name).expanduser().exists() or self.name.startswith((".", "/", "~"))

    @property
    def id(self) -> str:
        """The name without its revision."""
        return self.name if self.is_folder else self.name.partition("@")[0]

    @functools.cached_property
    def commit(self) -> str | None:
        """The commit that all files come from, or None for a folder.

        The hub is asked only if its cache has never seen this revision, so a restart gets the same model.
        """
        if self.is_folder:
            return None
        revision = self.name.partition("@")[2] or "main"
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        reference = self._cache / "refs" / revision
        for file in _IN_EVERY_MODEL:
            if not reference.is_file() and (path := self._download(file, revision)):
                return path.parent.name
        if reference.is_file():
            return reference.read_text()
        if self._is_offline:
            raise self._not_cached("it")
        raise ConfigError(f"there is no folder {self.name}, and no such model on the Hugging Face hub.", self.key)

    def find(self, file: str) -> Path | None:
        """Returns the local path of a file, downloading it if needed, or None if the model has no such file."""
        if not self.commit:
            path = Path(self.name, file).expanduser()
            return path if path.is_file() else None
        cached = self._client.try_to_load_from_cache(self.id, file, revision=self.commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        if self._is_offline and file == "tokenizer_config.json":  # Without it, a text would end with another token.
            raise self._not_cached(f"its {file}")
        if (downloaded := self._download(file, self.commit)) or self._is_offline:
            return downloaded
        with contextlib.suppress(OSError):  # The client notes an absence in the same way, but not if a mirror tells it.
            marker = self._cache / ".no_exist" / self.commit / file
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        return None

    def fetch(self, file: str) -> Path:
        """Returns the local path of a file that the model must have."""
        if path := self.find(file):
            return path
        if self.is_folder:
            raise ConfigError(f"there is no {Path(self.name, file)}. Give a folder that holds {file}.", self.key)
        if self._is_offline:
            raise self._not_cached(f"its {file}")
        raise ConfigError(f"{self.name} has no {file} on the Hugging Face hub.", self.key)

    def _download(self, file: str, revision: str) -> Path | None:
        """Returns None if the hub says that there is no such file. Offline, the cache is all that there is."""
        if self._is_offline:
            return None
        errors = self._client.errors
        try:
            return Path(self._client.hf_hub_download(self.id, file, revision=revision))
        except errors.GatedRepoError:
            problem = f"{self.id} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN to your token."
        except errors.RevisionNotFoundError:
            problem = f"{self.id} has no revision {revision!r} on the Hugging Face hub. Name one as {self.id}@REVISION."
        except errors.HFValidationError:
            problem = f"there is no folder {self.name}, and that is no valid name on the Hugging Face hub."
        except Exception as error:  # The client raises many unrelated types.
            status = _http_status(error)
            if status not in (401, 403, 404):
                raise MachineError(
                    f"{self.name} is not a folder, and the Hugging Face hub cannot give its {file} now "
                    f"({status or first_line(error.__cause__ or error)}). Try again, or give a folder. "
                    "With HF_HUB_OFFLINE=1, only the files that are in the hub's cache are used.",
                    self.key,
                ) from None
            if status == 404 and not isinstance(error, errors.RepositoryNotFoundError):
                return None
            problem = (
                f"there is no folder {self.name}, and the Hugging Face hub does not show such a model ({status}). "
                "Check the name. For a private model, set HF_TOKEN to a token that may read it."
            )
        raise ConfigError(problem, self.key)

    def _not_cached(self, what: str) -> ConfigError:
        problem = f"{self.name} is not a folder, HF_HUB_OFFLINE is set, and {what} is not in the Hugging Face cache."
        return ConfigError(problem, self.key)

    @property
    def _client(self) -> Any:
        try:
            import huggingface_hub.constants
            import huggingface_hub.errors
        except ImportError:
            problem = f"there is no folder {self.name}. To fetch it from the Hugging Face hub, run in elf's checkout"
            raise ConfigError(f"{problem}: pip install '.[text]'", self.key) from None
        return huggingface_hub

    @property
    def _is_offline(self) -> bool:
        return bool(self._client.constants.HF_HUB_OFFLINE)

    @property
    def _cache(self) -> Path:
        return Path(self._client.constants.HF_HUB_CACHE, "--".join(["models", *self.id.split("/")]))


def _http_status(error: BaseException | None) -> int | None:
    """Returns the status of the answer behind an error, if the hub has given one."""
    while error and getattr(error, "response", None) is None:
        error = error.__cause__
    return error.response.status_code if error else None  # type: ignore[attr-defined]
