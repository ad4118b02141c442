"""What Hugging Face's saved tables and Parquet files share: Arrow's values, and the description of features."""

from collections.abc import Mapping
from typing import Any

from elf.data.source import ClassNames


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


def to_python(value: Any) -> Any:
    """Converts an Arrow value. A list of numbers becomes one array, which is far faster than item by item."""
    items: Any = getattr(value, "values", None)
    is_numeric_list = hasattr(items, "null_count") and str(items.type).startswith(("int", "uint", "float", "double"))
    if is_numeric_list and not items.null_count:
        return items.to_numpy()
    return value.as_py()
