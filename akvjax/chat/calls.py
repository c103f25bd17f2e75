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
from akvjax.chat.schemas import listed, options, properties_of, type_of, types_of

_JSON = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
_SPACE = re.compile(r"\s*")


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
    key_on_new_line: re.Pattern[str]
    next_call: re.Pattern[str]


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
    bare_key, bare_tail = key.removeprefix(r"\s*"), loose(family.tail).removeprefix(r"\s*")
    next_call = f"{bare_tail}(?:{loose(family.closing)}{loose(family.opening)})?{head}"
    key += r"\n?" * before.endswith("\n")
    return _Patterns(*map(re.compile, [head, loose(family.tail), closing, key, value_end, rf"\n{bare_key}", next_call]))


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
    for call in listed(value) or [None]:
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
    shapes, arguments = options(schema, schema), dict[str, Any]()
    while key := patterns.key.match(text, at):
        if not (end := patterns.value_end.search(text, key.end())):
            raise ValueError
        declared = [properties_of(shape).get(key[1], shape.get("additionalProperties")) for shape in shapes]
        fields = [option for field in declared for option in options(field, schema)]
        value = text[key.end() : end.start()]
        arguments[key[1]], at = _typed(value, {name for field in fields for name in types_of(field)}), end.end()
        # A value that has swallowed another argument, or another call, is one whose closing tag is missing.
        swallowed = {inner[1] for inner in patterns.key_on_new_line.finditer(value)} - arguments.keys()
        if patterns.next_call.search(value) or any(swallowed & properties_of(shape).keys() for shape in shapes):
            raise ValueError
    return arguments, at


def _typed(text: str, types: set[str]) -> Any:
    """Raw text as a value of one of these types, or of any if there are none. Failing that, it stays a string."""
    types = types | {"integer", "number"} if types & {"integer", "number"} else types
    for value in _readings(text) if types != {"string"} else ():
        if not isinstance(value, str) and (not types or type_of(value) in types):
            return value
    return text


def _readings(text: str) -> Iterator[Any]:
    for read in json.loads, ast.literal_eval:  # Qwen3-Coder's template writes lists and booleans as Python does
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            if not isinstance(value := read(text.strip()), tuple):  # as 1,000 would be
                yield json.loads(json.dumps(value, allow_nan=False))
