"""Reads one block of tool calls, in any family's form."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from akvjax.chat.families import Family
from akvjax.chat.messages import Json

_JSON = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
_SPACE = re.compile(r"\s*")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


class _Patterns(NamedTuple):
    head: re.Pattern[str]
    tail: re.Pattern[str]
    closing: re.Pattern[str]
    key: re.Pattern[str]
    value_end: re.Pattern[str]


def read_block(text: str, at: int, family: Family, schemas: Mapping[str, Json]) -> tuple[list[Call], int] | None:
    """The calls in the block whose opener ends at `at`, and the block's end. None if it is malformed or unfinished.

    More text never changes a result, so a stream gives what the whole text would.
    """
    patterns, calls = _patterns(family), list[Call]()
    try:
        while not calls or not (closing := patterns.closing.match(text, at)):
            if family.head.startswith("{"):
                found, at = _objects(text, at if family.opening else 0)
            else:
                head = _expect(patterns.head, text, at)
                if family.parameter:
                    arguments, at = _parameters(text, head.end(), patterns, schemas.get(head[1], {}))
                else:
                    arguments, at = _json(text, head.end())
                found, at = [(head[1], arguments)], _expect(patterns.tail, text, at).end()
            for name, arguments in found:
                # With no opening to go by, only a known name tells a call from an answer in JSON.
                if not isinstance(arguments, dict) or not (family.opening or name in schemas):
                    return None
                calls.append(Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
                "".join(calls[-1]).encode()  # an escape can spell half of a character
    except (ValueError, RecursionError):
        return None
    return calls, closing.end()


def types_of(schema: Any, root: Json, depth: int = 8) -> set[str]:
    """The JSON types that a schema names. `root` holds its definitions."""
    if not isinstance(schema, dict) or not depth:
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    types |= {_TYPES.get(type(value), "null") for value in _listed(schema.get("enum")) + _listed(schema.get("const"))}
    for option in (*_listed(schema.get("anyOf")), *_listed(schema.get("oneOf")), *_listed(schema.get("allOf"))):
        types |= types_of(option, root, depth - 1)
    return types | types_of(referred_to(schema, root), root, depth - 1)


def referred_to(schema: Json, root: Any) -> Any:
    """The target of the schema's local `$ref`, or None."""
    if not isinstance(path := schema.get("$ref"), str):
        return None
    for key in path.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


@cache
def _patterns(family: Family) -> _Patterns:
    def loose(text: str) -> str:
        return "".join(rf"\s*{re.escape(word)}" for word in text.split())

    head = family.head_pattern or loose(family.head).replace("NAME", r'([^\s<>"]+)')
    before, _, after = family.parameter.partition("VALUE")
    key = loose(before).replace("KEY", r'([^\n<>"]+)')
    # A value is raw text, which may hold the closing tag. It ends only where more of the call follows.
    follows = rf"(?={key}|{loose(family.tail)}(?:{loose(family.closing)}|{head}))"
    value_end = r"\n?" * after.startswith("\n") + re.escape(after.strip()) + follows
    closing = loose(family.closing) or r"[\s;]*"
    return _Patterns(
        *map(re.compile, [head, loose(family.tail), closing, key + r"\n?" * before.endswith("\n"), value_end])
    )


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if match := pattern.match(text, at):
        return match
    raise ValueError


def _json(text: str, at: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, _expect(_SPACE, text, at).end())


def _objects(text: str, at: int) -> tuple[list[tuple[str, Any]], int]:
    """A call that is one JSON object, with its keys in any order, or a list of such calls."""
    value, at = _json(text, at)
    found = []
    for call in _listed(value) or [None]:
        if not isinstance(call, dict) or not isinstance(name := call.pop("name", None), str) or not name:
            raise ValueError
        arguments = call.pop("arguments" if "arguments" in call else "parameters", None)
        if call.keys() - {"type", "id"}:  # these would be lost
            raise ValueError
        found.append(
            (name, json.loads(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments)
        )
    return found, at


def _parameters(text: str, at: int, patterns: _Patterns, schema: Json) -> tuple[Json, int]:
    properties, arguments = schema.get("properties"), {}
    while key := patterns.key.match(text, at):
        if not (end := patterns.value_end.search(text, key.end())):
            raise ValueError
        types = types_of(properties.get(key[1]) if isinstance(properties, dict) else None, schema)
        arguments[key[1]], at = _typed(text[key.end() : end.start()], types), end.end()
    return arguments, at


def _typed(text: str, types: set[str]) -> Any:
    """Raw text as a value of one of these types. It stays a string if it spells none of them."""
    types = types | {"integer"} if "number" in types else types
    for value in _readings(text) if types != {"string"} else ():
        if not isinstance(value, str) and ("string" not in types or _TYPES.get(type(value), "null") in types):
            return value
    return text


def _readings(text: str) -> Iterator[Any]:
    for read in json.loads, ast.literal_eval:  # Qwen3-Coder's template writes lists and booleans as Python does
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            yield json.loads(json.dumps(read(text.strip()), allow_nan=False))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
