"""The most that one request may hold. Each limit is far above what agents send, and is checked before costly work."""

import json
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from akvjax.cache.history import Edit, History
from akvjax.chat.messages import require_text
from akvjax.errors import TOO_LONG, InputError

BODY_BYTES = 2**24
"""The default. It is about four million tokens of text."""
NESTING = 64
CONTAINERS = 2**19
VALUES = 2**21
FIELDS = 256
ENTRIES = {
    **dict.fromkeys(["messages", "cache", "drop_message", "reposition"], 2**14),
    **dict.fromkeys(["drop_rule.drop_messages", "drop_rule.full_messages"], 2**14),
    **dict.fromkeys(["logit_bias", "stop_token_ids"], 2**15),
    **dict.fromkeys(["tools", "tool_choice.allowed_tools.tools"], 2**10),
    "stop": 64,
}
CHARACTERS = {"tools": 2**20, "response_format": 2**20, "cache_policy": 2**16}
"""Of each field as compact JSON."""
CALLS = 2**15
SPANS = 2**17
CHOICES = 128
CHOICE_TOKENS = 2**24
"""Prompt tokens, counted once for each choice."""

_SAMPLE, _CUT_TOKENS = 2**17, 256  # characters counted at a time, and far more tokens than a cut between them adds
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str, skipkeys=True).encode


def read_json(body: bytes) -> Any:
    """Parsed JSON can take thirty times the memory of its text, so the brackets and commas are counted first."""
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    brackets = marks[marks != ord(",")]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    require_at_most(len(brackets) // 2, CONTAINERS, "The body", "lists and objects")
    require_at_most(len(marks) - len(brackets) // 2, VALUES, "The body", "values")
    require_at_most(np.cumsum(np.where(opens, 1, -1)).max(initial=0), NESTING, "The body", "levels of nesting")
    try:
        return json.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"The body is not JSON in UTF-8: {error}.") from None


def require_small_fields(body: dict[str, Any]) -> None:
    require_at_most(len(body), FIELDS, "The body", "fields")
    for name, most in ENTRIES.items():
        require_at_most(len(_entries(body, name)), most, name, "entries", name)
    for name in "messages", "drop_rule.full_messages":
        calls = sum(len(_entries(message, "tool_calls")) for message in _entries(body, name))
        require_at_most(calls, CALLS, name, "tool calls", name)
    for name, most in CHARACTERS.items():
        if isinstance(body.get(name), list | dict | str):
            require_at_most(len(_compact(body[name])), most, name, "characters as JSON", name)


def _entries(value: Any, path: str) -> Collection[Any]:
    """The list or the object at this path. Whatever has another shape is refused later."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, list | dict) else ()


def require_could_fit(text: str, tokenizer: Tokenizer, positions: int, name: str) -> None:
    """Refuse a huge text that no operation can divide, having tokenised only enough of it to know."""
    if len(text) > 8 * max(positions, _SAMPLE):
        require_text(text, name)
        parts = (tokenizer.encode_batch_fast([text[at : at + _SAMPLE]])[0] for at in range(0, len(text), _SAMPLE))
        if any(count > positions for count in accumulate(len(part) - _CUT_TOKENS for part in parts)):
            problem = f"{TOO_LONG} By itself, {name} needs more than the model's {positions} positions. Shorten it."
            raise InputError(problem, code="context_length_exceeded")


def history_within(token_ids: Any, edits: Sequence[Edit]) -> History:
    require_at_most(sum(len(edit.spans) for edit in edits), SPANS, "The request", "spans of tokens to drop", "cache")
    return History().extend(token_ids, edits)


def require_at_most(count: int, most: int, whole: str, parts: str, param: str | None = None) -> None:
    if count > most:
        raise InputError(f"{whole} has {count:,} {parts}. Give at most {most:,}.", param=param, code="limit_exceeded")
