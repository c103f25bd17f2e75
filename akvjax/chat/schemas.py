"""As much of JSON Schema as it takes to read and write arguments one by one, outside JSON."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from akvjax.chat.messages import Json

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_SHAPES, _DEEPEST = 256, 8  # references can form loops
# Work is counted in entries copied. Schemas as people and libraries write them take less than one a character.
_WORK_A_CHARACTER, _MOST_WORK, _STEP = 16, 2**20, 8


class Field(NamedTuple):
    options: list[Json]
    """The plain schemas of which its value must fit one."""
    types: set[str]


class Shape(NamedTuple):
    """One way to fill in a tool's arguments."""

    fields: dict[str, Field]
    required: set[str]
    others: Field | None
    """For the arguments that are not listed, if it takes any."""


def shapes_of(schema: Json) -> list[Shape]:
    """A tool's schema with references and combinations undone. Empty if that would be out of proportion to its size."""
    try:
        return _Expansion(schema).shapes()
    except _TooIntricateError:
        return []


def values_of(option: Json) -> list[Any] | None:
    """All values that a plain schema allows, if it lists them."""
    values = [option["const"]] if "const" in option else option.get("enum")
    return values if isinstance(values, list) else None


def types_of(option: Json) -> set[str]:
    """The types that a plain schema names. None of them, if it allows any."""
    if (values := values_of(option)) is not None:
        return set(map(type_of, values))
    return {name for name in listed(option.get("type")) if isinstance(name, str)}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def standalone(schema: Json, root: Json) -> Json:
    """A part of `root`, with all that its references need."""

    def moved(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(moved, value)) if isinstance(value, list) else value
        local = isinstance(path := value.get("$ref"), str) and path.startswith("#")
        parts = {key: moved(part) for key, part in value.items() if key != "$id"}
        return parts | ({"$ref": f"#/$defs/root{value['$ref'][1:]}"} if local else {})

    return schema if (part := moved(schema)) == schema else part | {"$defs": {"root": moved(root)}}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class _TooIntricateError(Exception):
    pass


class _Expansion:
    def __init__(self, root: Json) -> None:
        self._root, self._work_left = root, min(_WORK_A_CHARACTER * (len(json.dumps(root)) + _STEP), _MOST_WORK)

    def shapes(self) -> list[Shape]:
        if len(options := list(self._options(self._root, _DEEPEST))) > _MOST_SHAPES:
            raise _TooIntricateError
        return list(map(self._shape, options))

    def _shape(self, option: Json) -> Shape:
        others = option.get("additionalProperties", "properties" not in option)
        return Shape(
            {key: self._field(schema) for key, schema in _properties(option).items()},
            {key for key in listed(option.get("required")) if isinstance(key, str)},
            None if others is False else self._field(others),
        )

    def _field(self, schema: Any) -> Field:
        options = list(self._options(schema, _DEEPEST))
        return Field(options, {name for option in options for name in types_of(option)})

    def _options(self, schema: Any, depth: int) -> Iterator[Json]:
        schema = self._counted(schema if isinstance(schema, dict) and depth else {})
        keyword = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if schema.get(key)), None)
        rest = {key: value for key, value in schema.items() if key != keyword}
        if keyword is None:
            yield schema
        elif keyword == "$ref":
            target = _target(schema, self._root)
            yield from [schema] if target is None else self._options(_both(target, rest), depth - 1)
        elif keyword == "allOf":
            for part in listed(schema[keyword]):
                rest = self._counted(_both(_target(part, self._root) or part, rest) if isinstance(part, dict) else rest)
            yield from self._options(rest, depth - 1)
        else:
            for part in listed(schema[keyword]):
                yield from self._options(_both(part if isinstance(part, dict) else {}, rest), depth - 1)

    def _counted(self, schema: Json) -> Json:
        parts = [schema, *(schema.get(key) for key in ("properties", "required", "enum", "type", "$ref"))]
        self._work_left -= _STEP + sum(len(part) for part in parts if isinstance(part, dict | list | str))
        if self._work_left < 0:
            raise _TooIntricateError
        return schema


def _properties(schema: Json) -> Json:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _target(schema: Json, root: Json) -> Json | None:
    if not isinstance(path := schema.get("$ref"), str) or not path.startswith("#"):
        return None
    target: Any = root
    for key in path.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _both(first: Json, second: Json) -> Json:
    both = first | second
    if "properties" in both:
        both["properties"] = _properties(first) | _properties(second)
    if "required" in both:
        both["required"] = listed(first.get("required")) + listed(second.get("required"))
    return both
