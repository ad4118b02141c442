"""The base of every config section, and pydantic's errors put in plain words."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from elf.errors import ConfigError, suggest
from elf.redaction import redacted


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ConfigError(f"expected a number, got {str(value).lower()}.")
    return value


Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
Integer = Annotated[int, Field(gt=-(2**31), lt=2**31), BeforeValidator(_not_bool)]
Natural = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_not_bool)]


class Section(pydantic.BaseModel):
    """A frozen part of the config, whose unknown keys are errors unless it sets `extra="allow"`."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in given.items():
            if key not in keys and cls.model_config["extra"] == "forbid":
                raise ConfigError(f"unknown key (set to {show(value)}). {suggest(key, keys)}", key)
        # Python users write None, which YAML reads as text.
        return {key: None if isinstance(value, str) and value == "None" else value for key, value in given.items()}

    def plain(self) -> dict[str, Any]:
        """Returns the section as plain values that YAML can hold."""
        return self.model_dump(mode="json", by_alias=True)


def validate(kind: Any, value: Any) -> Any:
    """Returns `value` converted to the type `kind`, or raises a ConfigError for the first thing that is wrong."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as errors:
        raise _explain(errors.errors()[0], value) from None


def natural_or(word: str, number: str) -> pydantic.PlainValidator:
    """Returns a validator that accepts `word` or an integer from 0. `number` describes that integer in the message."""

    def check(value: Any) -> int | str:
        try:
            return value if value == word else validate(Natural, value)
        except ConfigError:
            raise ConfigError(f"{show(value)} is not valid: it should be {word}, or {number}.") from None

    return pydantic.PlainValidator(check)


def show(value: Any) -> str:
    """Returns a value as text for a message. It is shortened, and None and booleans are spelled as in YAML."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    short = reprlib.Repr()
    short.maxstring = short.maxother = 120
    return short.repr(redacted(value))  # Once it is shortened, a password may no longer look like one.


def _explain(error: Any, value: Any) -> ConfigError:
    """Returns one of pydantic's errors about `value` as a ConfigError, with a dotted key and plain words."""
    keys = []
    # The location also holds the labels of a union's members, so keep only the parts that index the value.
    for part in error["loc"]:
        is_key = isinstance(value, Mapping) and part in value
        is_index = isinstance(value, list) and isinstance(part, int)
        if is_key or is_index:
            keys.append(part)
            value = value[part]
    given = error["input"]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        problem = cause.problem
        if cause.key:
            keys.append(cause.key)
    elif error["type"] == "missing":
        problem = "this key is required."
        keys.append(error["loc"][-1])
    elif error["type"] == "literal_error":
        problem = f"{show(given)} is not valid. {suggest(given, _choices(error))}"
    elif error["type"] in ("model_type", "dict_type"):
        problem = f"expected a mapping of keys to values, got {show(given)}."
    else:
        problem = f"{show(given)} is not valid: {error['msg'].replace('Input should', 'it should')}."
    return ConfigError(problem, ".".join(map(str, keys)))


def _choices(error: Any) -> list[str]:
    """Returns the values of a Literal, which pydantic gives only as text such as `'a', 'b' or 'c'`."""
    text = error["ctx"]["expected"].replace(" or ", " ").replace("'", "")
    return re.findall(r"[^ ,]+", text)
