"""As much of JSON Schema as it takes to read and write arguments one by one, outside JSON."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from akvjax.chat.messages import Json

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_OPTIONS, _DEEPEST = 256, 8  # references can form loops


def options(schema: Any, root: Json) -> list[Json]:
    """The plain schemas of which a value must fit one, with references into `root` and combinations undone."""
    return list(islice(_options(schema, root, _DEEPEST), _MOST_OPTIONS))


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


def properties_of(option: Json) -> Json:
    return option["properties"] if isinstance(option.get("properties"), dict) else {}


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


def _options(schema: Any, root: Json, depth: int) -> Iterator[Json]:
    if not isinstance(schema, dict) or not depth:
        yield {}
        return
    keyword = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if schema.get(key)), None)
    rest = {key: value for key, value in schema.items() if key != keyword}
    if keyword is None:
        yield schema
    elif keyword == "$ref":
        target = _target(schema, root)
        yield from [schema] if target is None else _options(_both(target, rest), root, depth - 1)
    elif keyword == "allOf":
        for part in listed(schema[keyword]):
            rest = _both(_target(part, root) or part, rest) if isinstance(part, dict) else rest
        yield from _options(rest, root, depth - 1)
    else:
        for part in listed(schema[keyword]):
            yield from _options(_both(part if isinstance(part, dict) else {}, rest), root, depth - 1)


def _target(schema: Json, root: Json) -> Json | None:
    target: Any = root if "$ref" in schema else None
    for key in str(schema.get("$ref")).split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _both(first: Json, second: Json) -> Json:
    both = first | second
    if "properties" in both:
        both["properties"] = properties_of(first) | properties_of(second)
    if "required" in both:
        both["required"] = listed(first.get("required")) + listed(second.get("required"))
    return both
