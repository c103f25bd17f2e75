"""Where parts of messages end up in a prompt's text, found by rendering once more with marks around them.

A search for the text itself would fail where a template trims or escapes it, or has the same words of its own.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from os.path import commonprefix
from typing import NamedTuple

from akvjax.cache.history import Span
from akvjax.chat.messages import Message, think_block

_MARK = re.compile("\ud801([0-9]+)\ud802")  # half characters, which no message can hold


class Selection(NamedTuple):
    """Characters of one message's `content` or `reasoning_content`, or with `tool_calls`, of its first call's name."""

    message: int
    field: str
    start: int
    stop: int


class Located(NamedTuple):
    spans: list[list[Span]]
    """For each selection, the stretches of the text that it became. None of them, if the template left it out."""
    exact: bool
    """False if the marks changed what the template did, so that the stretches cannot be trusted."""


def text_of(message: Message, field: str) -> str:
    value = message.get(field, "")
    return value[0]["function"]["name"] if isinstance(value, list) else value


def locate(
    selections: list[Selection], messages: list[Message], render: Callable[[list[Message]], str], text: str
) -> Located:
    """`text` is what `render` gives for `messages`."""

    @cache  # a text may have many selections
    def cores(index: int, field: str) -> list[Span]:
        may_think = messages[index]["role"] == "assistant" and field == "content"
        return list(_cores(text_of(messages[index], field), may_think))

    cuts, parts = defaultdict[tuple[int, str], list[tuple[int, int]]](list), list[tuple[int, str, str]]()
    for number, (index, field, start, stop) in enumerate(selections):
        source = text_of(messages[index], field)
        for low, high in cores(index, field):
            if (low := max(low, start)) < (high := min(high, stop)):
                cuts[index, field] += (low, 2 * len(parts)), (high, 2 * len(parts) + 1)
                parts.append((number, source[start:low], source[high:stop]))
    marked = list(messages)
    for (index, field), places in cuts.items():
        marked[index] = _with_marks(marked[index], field, sorted(places))
    pieces = _MARK.split(render(marked)) if cuts else [text]
    found, offset = dict[int, int](), 0
    for piece, label in zip(pieces[::2], pieces[1::2], strict=False):
        found.setdefault(int(label), offset := offset + len(piece))
    spans: list[list[Span]] = [[] for _ in selections]
    for part, (number, before, after) in enumerate(parts):
        if 2 * part in found and 2 * part + 1 in found:  # widen it again over what the template has kept of its edges
            low, high = found[2 * part], found[2 * part + 1]
            low -= len(commonprefix([before[::-1], text[max(low - len(before), 0) : low][::-1]]))
            spans[number].append((low, high + len(commonprefix([after, text[high : high + len(after)]]))))
    return Located(spans, "".join(pieces[::2]) == text)


def _cores(source: str, may_think: bool) -> Iterator[Span]:
    """Where a mark disturbs nothing: inside white space that may be trimmed, and apart from a think block's tags."""
    block = think_block(source, opened=True) if may_think else None
    for start, stop in [block.span("reasoning"), (block.end(), len(source))] if block else [(0, len(source))]:
        yield stop - len(source[start:stop].lstrip()), start + len(source[start:stop].rstrip())


def _with_marks(message: Message, field: str, places: list[tuple[int, int]]) -> Message:
    source, pieces, done = text_of(message, field), [], 0
    for at, label in places:
        pieces.append(f"{source[done:at]}\ud801{label}\ud802")
        done = at
    marked = "".join(pieces) + source[done:]
    if field != "tool_calls":
        return message | {field: marked}
    first, *rest = message[field]
    return message | {field: [first | {"function": first["function"] | {"name": marked}}, *rest]}
