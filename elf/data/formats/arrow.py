"""What Hugging Face's saved tables and Parquet files share: Arrow's values, and the description of features."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from elf.data.formats import images
from elf.data.source import ClassNames
from elf.errors import ConfigError
from elf.task import Batch


def class_names(features: Mapping[str, Any]) -> ClassNames:
    """Returns the names of each ClassLabel column, or of each column that is a list of them."""
    found = {}
    for field, feature in features.items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and inner.get("_type", "ClassLabel") == "ClassLabel":
            names = inner.get("names")
            if names and isinstance(names, list) and all(isinstance(name, str) for name in names):
                found[field] = tuple(names)
    return found


def is_image(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "Image"


def has_images(feature: Any) -> bool:
    """Returns whether a feature is an image that `datasets` would decode, or holds one at any depth."""
    if is_image(feature):
        return bool(feature.get("decode", True))
    inner = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else ()
    return any(map(has_images, inner))


def with_images(row: Batch, features: Mapping[str, Any], rgb_fields: Collection[str], where: str) -> Batch:
    """Returns the row with the images decoded in the fields that `features` describes."""

    def decoded(value: Any, feature: Any, field: str) -> Any:
        if value is None or not has_images(feature):
            return value
        if is_image(feature):
            return images.decode(
                image_bytes(value, field, where), f"in {where}", as_rgb=images.is_rgb(field, rgb_fields)
            )
        if isinstance(value, dict):
            if "_type" in feature:  # A Sequence of a dict is stored as a dict of lists.
                feature = {key: [member] for key, member in feature["feature"].items()}
            return {key: decoded(item, feature.get(key), key) for key, item in value.items()}
        item_feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return [decoded(item, item_feature, field) for item in value]

    return row | {field: decoded(row[field], feature, field) for field, feature in features.items() if field in row}


def image_bytes(image: Any, field: str, where: str) -> bytes:
    if not (image and image.get("bytes")):
        raise ConfigError(f"{where} has no bytes in {field!r}, only {image!r}. Write the file with its images in it.")
    return image["bytes"]


def to_python(value: Any) -> Any:
    """Converts an Arrow value. A list of numbers becomes one array, which is far faster than item by item."""
    items: Any = getattr(value, "values", None)
    is_numeric_list = hasattr(items, "null_count") and str(items.type).startswith(("int", "uint", "float", "double"))
    if is_numeric_list and not items.null_count:
        return items.to_numpy()
    return _as_written(value.type)(value.as_py())


def column_to_python(column: Any) -> list[Any]:
    """Converts each value of an Arrow column, without making arrays."""
    convert = _as_written(column.type)
    return column.to_pylist() if convert is _unchanged else list(map(convert, column.to_pylist()))


@functools.cache
def _as_written(kind: Any, in_list: bool = False) -> Callable[[Any], Any]:
    """Returns the function that gives a value of this Arrow type the form that it has in a file of JSON lines.

    Values of Arrow's JSON type are parsed. A struct has a null for each key that only other structs in its column have,
    so within a list, such as a chat's tool calls, those are left out.
    """
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed
    if types.is_struct(kind):
        members = {field.name: _as_written(field.type, in_list) for field in kind}
        return lambda struct: (
            struct
            and {name: members[name](value) for name, value in struct.items() if value is not None or not in_list}
        )
    if types.is_map(kind) and in_list:
        convert = _as_written(kind.item_type, in_list)
        return lambda pairs: None if pairs is None else {name: convert(value) for name, value in pairs}
    if hasattr(kind, "value_field") and (convert := _as_written(kind.value_type, True)) is not _unchanged:
        return lambda items: items and list(map(convert, items))
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _parsed(text: str | None) -> Any:
    return text and json.loads(text)
