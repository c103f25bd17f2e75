"""Reads one block of tool calls, in any family's form."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from akvjax.chat.embedded import read_json, require_within_limits
from akvjax.chat.families import Family
from akvjax.chat.messages import Json
from akvjax.chat.schemas import Shape, listed, shapes_of, type_of

_JSON = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
_SPACE = re.compile(r"\s*")
_LONGEST_LITERAL = 2**16  # Python's parser is slow, and keeps the GIL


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


class BlockReader:
    def __init__(self, family: Family, tools: list[Json]) -> None:
        self._family, self._patterns = family, _patterns(family)
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._shapes: dict[str, list[Shape]] = {}

    def read(self, text: str, opener: tuple[int, int], final: bool) -> tuple[list[Call], int] | None:
        """The calls in the block with an opener at this span, and the block's end. None if malformed or unfinished.

        More text never changes a result, so a stream gives what the whole text would.
        """
        if not (final or self._family.closing):
            return None
        calls, at = list[Call](), opener[1] if self._family.opening else opener[0]
        try:
            while not calls or not (closing := self._patterns.closing.match(text, at)):
                found, at = _objects(text, at) if self._family.head.startswith("{") else self._tagged(text, at)
                calls += (self._call(*call) for call in found)
        except (ValueError, RecursionError):
            return None
        return calls, closing.end()

    def _tagged(self, text: str, at: int) -> tuple[list[tuple[str, Any]], int]:
        """A call whose name stands in its head."""
        head = _expect(self._patterns.head, text, at)
        if self._family.parameter:
            if (name := head[1]) not in self._shapes:
                self._shapes[name] = shapes_of(self._schemas.get(name, {}))
            arguments, at = _parameters(text, head.end(), self._patterns, self._shapes[name])
        else:
            arguments, at = _json(text, head.end())
        return [(head[1], arguments)], _expect(self._patterns.tail, text, at).end()

    def _call(self, name: str, arguments: Any) -> Call:
        # With no opening to go by, only a known name tells a call from an answer in JSON.
        if not isinstance(arguments, dict) or not (self._family.opening or name in self._schemas):
            raise ValueError
        call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        # The next request must be able to carry it back. An escape can spell half of a character.
        require_within_limits(call.arguments)
        "".join(call).encode()
        return call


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
        arguments = read_json(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
        found.append((name, arguments))
    return found, at


def _parameters(text: str, at: int, patterns: _Patterns, shapes: list[Shape]) -> tuple[Json, int]:
    arguments: Json = {}
    while key := patterns.key.match(text, at):
        if not (end := patterns.value_end.search(text, key.end())):
            raise ValueError
        fields = filter(None, (shape.fields.get(key[1], shape.others) for shape in shapes))
        value = text[key.end() : end.start()]
        arguments[key[1]], at = _typed(value, {name for field in fields for name in field.types}), end.end()
        # A value that has swallowed another argument, or another call, is one whose closing tag is missing.
        swallowed = {inner[1] for inner in patterns.key_on_new_line.finditer(value) if inner[1] not in arguments}
        if patterns.next_call.search(value) or any(name in shape.fields for name in swallowed for shape in shapes):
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
    # Qwen3-Coder's template writes lists and booleans as Python does.
    for read in (read_json, ast.literal_eval) if len(text) <= _LONGEST_LITERAL else (read_json,):
        with suppress(ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError):
            if not isinstance(value := read(text.strip()), tuple):  # as 1,000 would be
                yield read_json(json.dumps(value, allow_nan=False))
