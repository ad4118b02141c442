"""Reads a pretrained model's safetensors files by slices, so that each device gets its own part and no more."""

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import elf
from elf.recipes.text import pretrained
from elf.recipes.text.huggingface import layout
from elf.recipes.text.huggingface.configs import Reader
from elf.recipes.text.huggingface.layout import Place
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.transformer import Shape, abstract_variables

_ONE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # Older models store these constants.
_ROWS_AT_ONCE = 4096
# Rows this close, as a share of a usual row's length, count as equal. SmolLM2's end of a turn has 0.02, or 0.14 tuned.
_ALIKE = 0.05
VOCABULARY_AXES = {"tokens/embedding": 0, "head": 1}


class _Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """One model's arrays. Nothing is downloaded or opened until a slice is read."""

    def __init__(self, model: PretrainedModel, shape: Shape) -> None:
        """The `shape` may have a larger vocabulary than the model. Each new token gets the mean of the others."""
        self._source = model
        self._model = model.name
        self._key = model.key
        self._shape = shape
        self._vocabulary = Reader.of(model).shape().vocabulary
        self._places = layout.places(dataclasses.replace(shape, vocabulary=self._vocabulary))

    def unread(self) -> dict[str, Any]:
        """Returns the `Transformer`'s variables, with an `Unread` for each array."""

        def leaf(path: Any, like: jax.ShapeDtypeStruct) -> Unread:
            _, *keys = (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey))
            return Unread(self, "/".join(keys), like.shape)

        return jax.tree.map_with_path(leaf, abstract_variables(self._shape))

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """Returns a part of a parameter, in float32."""
        where = self._places[name]
        if layout.is_stacked(name):
            return np.stack([self._read_place(place, index[1:]) for place in where[index[0]]])
        if name in VOCABULARY_AXES and self._shape.vocabulary > self._vocabulary:
            return self._read_extended(where[0], index, VOCABULARY_AXES[name])
        return self._read_place(where[0], index)

    def untrained(self, ids: Collection[int], others: Collection[int]) -> set[int]:
        """Returns those `ids` whose rows are all but equal to another's among them and the `others`.

        Tokens that pretraining never saw all get the same updates, and no other layer can then tell them apart.
        """
        compared = sorted({*ids, *others} & {*range(self._vocabulary)})
        found: set[int] = set()
        for name in VOCABULARY_AXES.keys() & self._places.keys():
            # Either table is stored with a row for each token.
            stored = self._arrays[_unprefixed(self._places[name][0].name)]
            first_rows = self._slice(stored, (slice(min(self._vocabulary, _ROWS_AT_ONCE)),))
            usual = np.median(np.linalg.norm(first_rows.astype(np.float32), axis=1))
            with pretrained.open_safetensors(stored.file, self._key) as file:
                table = file.get_slice(stored.name)
                rows = np.array([table[number : number + 1][0] for number in compared], np.float32)
            for number in set(ids).intersection(compared):
                distances = np.linalg.norm(rows - rows[compared.index(number)], axis=1)
                if (distances < _ALIKE * usual).sum() > 1:
                    found.add(number)
        return found

    def _read_extended(self, place: Place, index: tuple[slice, ...], axis: int) -> np.ndarray:
        """Returns a part of a table that has grown along this axis."""

        def read(tokens: slice) -> np.ndarray:
            return self._read_place(place, (*index[:axis], tokens, *index[axis + 1 :]))

        start, stop, _ = index[axis].indices(self._shape.vocabulary)
        parts = [read(slice(start, min(stop, self._vocabulary)))] if start < self._vocabulary else []
        if stop > self._vocabulary:
            mean = read(slice(None)).mean(axis, np.float64, keepdims=True).astype(np.float32)
            parts.append(mean.repeat(stop - max(start, self._vocabulary), axis))
        return np.concatenate(parts, axis)

    def _read_place(self, place: Place, index: tuple[slice, ...]) -> np.ndarray:
        stored = self._arrays[_unprefixed(place.name)]
        columns = place.columns[index[-1]]
        covering = (*index[:-1], slice(int(columns.min()), int(columns.max()) + 1))
        part = self._slice(stored, covering[::-1]).T if place.is_transposed else self._slice(stored, covering)
        values = np.take(part, columns - columns.min(), -1).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise elf.ConfigError(f"{stored.name} in {stored.file} has values that are not finite.", self._key)
        return values

    def _slice(self, stored: _Stored, index: tuple[slice, ...]) -> np.ndarray:
        # The file is opened for each slice, because closing it gives back the pages that were read.
        with pretrained.open_safetensors(stored.file, self._key) as file:
            return file.get_slice(stored.name)[index]

    @functools.cached_property
    def _arrays(self) -> dict[str, _Stored]:
        arrays = {}
        for path in self._files():
            with pretrained.open_safetensors(path, self._key) as file:
                for name in file.keys():  # noqa: SIM118
                    part = file.get_slice(name)
                    arrays[_unprefixed(name)] = _Stored(path, name, tuple(part.get_shape()), part.get_dtype())
        if self._shape.tied and (head := arrays.pop(f"{layout.HEAD}.weight", None)):
            table = arrays.setdefault(_unprefixed(self._places["tokens/embedding"][0].name), head)
            self._check_tied(table, head)
        self._check_fit(arrays)
        return arrays

    def _files(self) -> list[Path]:
        repository = self._source.repository
        index_file = repository.find(_INDEX)
        if not index_file and (file := repository.find(_ONE_FILE)):
            return [file]
        index = pretrained.read_json(index_file, self._key).get("weight_map") if index_file else None
        if not (index and isinstance(index, dict)):
            raise elf.ConfigError(
                f"{self._model} gives neither {_ONE_FILE} nor {_INDEX}. "
                "A pytorch_model.bin is never read, since a pickle can run any code: save it as safetensors.",
                self._key,
            )
        names = sorted(set(map(str, index.values())))
        if outside := [name for name in names if Path(name).name != name]:
            problem = f"the {_INDEX} of {self._model} names {outside[0]!r}, which is not a file beside it."
            raise elf.ConfigError(problem, self._key)
        return [repository.fetch(name) for name in names]

    def _check_tied(self, table: _Stored, head: _Stored) -> None:
        count = table.shape[0]
        parts = [(slice(start, min(start + _ROWS_AT_ONCE, count)),) for start in range(0, count, _ROWS_AT_ONCE)]
        are_equal = (np.array_equal(self._slice(table, rows), self._slice(head, rows)) for rows in parts)
        if head is not table and not (table.shape == head.shape and all(are_equal)):
            raise elf.ConfigError(
                f"the config.json of {self._model} ties {head.name} to {table.name}, but their values differ. "
                "Set tie_word_embeddings to false there.",
                self._key,
            )

    def _check_fit(self, arrays: dict[str, _Stored]) -> None:
        wanted = {_unprefixed(place.name): place for where in self._places.values() for place in where}
        problems = [f"{place.name} is missing" for name, place in wanted.items() if name not in arrays]
        for name, stored in arrays.items():
            if name not in wanted:
                if not _BUFFERS.search(stored.name):
                    problems.append(f"{stored.name} is not a part of such a model")
            elif stored.dtype not in _FLOAT_TYPES:
                problems.append(f"{stored.name} has the type {stored.dtype}, and quantisation is not implemented")
            elif stored.shape != wanted[name].stored_shape:
                problems.append(f"{stored.name} has the shape {stored.shape}, not {wanted[name].stored_shape}")
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            problem = f"the weights of {self._model} do not fit its config.json: {'; '.join(problems[:3])}{more}."
            raise elf.ConfigError(problem, self._key)


class Unread:
    """A parameter that is still in its file. If `init` returns one, elf asks it for each device's slice."""

    is_lazy = True
    dtype = np.dtype(np.float32)

    def __init__(self, weights: Weights, name: str, shape: tuple[int, ...]) -> None:
        self._weights = weights
        self._name = name
        self.shape = shape

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self._weights.read(self._name, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[(slice(None),) * len(self.shape)], dtype)


def _unprefixed(name: str) -> str:
    """Returns an array's name without its prefix, which a model that was saved without its head lacks."""
    return name.removeprefix("transformer.").removeprefix("model.")
