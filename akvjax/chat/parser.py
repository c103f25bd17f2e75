"""A reply's text as reasoning, content and tool calls. However the text is cut into pieces, the result is the same."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import cache

from akvjax.chat.calls import Call, read_block
from akvjax.chat.families import Family
from akvjax.chat.messages import Json, Message

_CONTENT, _REASONING = "content", "reasoning_content"


class Thinking(Enum):
    """Whether the reply to a prompt starts with reasoning."""

    NO = auto()
    MAYBE = auto()
    BEGUN = auto()


class Parser:
    """Gives the deltas of OpenAI's stream. A call comes whole once it has closed, so a malformed one can be text.

    Line breaks next to markup are left out. Calls are read only if there are `tools`.
    """

    def __init__(self, family: Family, thinking: Thinking, tools: list[Json], parallel: bool = True) -> None:
        self._family, self._parallel = family, parallel
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._openers = (family.openers or (family.opening.strip(),)) if tools else ()
        think = family.think[:1] if thinking is Thinking.MAYBE else ()
        self._first_markers = (*think, *self._openers, *family.skipped)
        # After text, a think tag is text too, unless the family puts all of its text in sections.
        self._later_markers = (*think * bool(family.answer), *self._openers * family.after_text, *family.skipped)
        self._field = _REASONING if thinking is Thinking.BEGUN else _CONTENT
        self._unread, self._space, self._after_markup = "", "", thinking is Thinking.BEGUN
        self._written = set[str]()  # the fields that have text
        self._searched = 0  # how much of an open block is known to hold no end of it
        self._length = 0
        self.calls = 0
        self.is_quoted: Callable[[str, int], bool] = lambda markup, at: False
        """Whether the markup that starts at this place in the whole text is to stay text."""

    @property
    def done(self) -> bool:
        """Whether the reply has made the one call that it may."""
        return self.calls > 0 and not self._parallel

    def push(self, text: str) -> list[Json]:
        self._unread, self._length = self._unread + text, self._length + len(text)
        return list(self._read(final=False))

    def finish(self, text: str = "") -> list[Json]:
        """The deltas for the last of the text, and for whatever was held back."""
        deltas = self.push(text) + list(self._read(final=True))
        return deltas + [{self._field: self._space}] * bool(self._space and not self._after_markup)

    def parse(self, text: str) -> Message:
        """A whole reply as an assistant's message."""
        return message_of(self.finish(text))

    @property
    def _markers(self) -> tuple[str, ...]:
        if self._field == _REASONING:
            return self._family.think[1:2]
        return self._later_markers if _CONTENT in self._written else self._first_markers

    def _read(self, final: bool) -> Iterator[Json]:
        while self._unread and not self.done:
            markers = self._markers
            found = _finder(markers, final).search(self._unread)
            yield from self._write(found.start() if found else len(self._unread))
            if not found or markers != self._markers:
                continue
            if not (marker := found["whole"]):
                return
            if self.is_quoted(marker, self._length - len(self._unread)):
                yield from self._write(len(marker))
            elif marker not in self._openers:
                yield from self._skip(len(marker))
                self._field = _REASONING if marker == self._family.think[0] else _CONTENT
            elif block := self._block(len(marker), final):
                yield from self._skip(block[1])
                yield from map(self._call, block[0] if self._parallel else block[0][:1])
            elif final:
                yield from self._write(len(marker))
            else:
                return

    def _block(self, start: int, final: bool) -> tuple[list[Call], int] | None:
        closing = self._family.closing.strip()
        closed = closing and self._unread.find(closing, max(self._searched - len(closing) + 1, 0)) >= 0
        self._searched = len(self._unread)
        return read_block(self._unread, start, self._family, self._schemas) if closed or final else None

    def _call(self, call: Call) -> Json:
        self.calls += 1
        heading = {"index": self.calls - 1, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        return {"tool_calls": [heading | {"function": call._asdict()}]}

    def _skip(self, length: int) -> Iterator[Json]:
        """Pass over markup. Spaces that end the line before it are still text, or the next prompt would differ."""
        if (spaces := self._space.partition("\n")[0]) and self._field in self._written and not self._after_markup:
            yield {self._field: spaces}
        self._unread, self._space, self._after_markup, self._searched = self._unread[length:], "", True, 0

    def _write(self, length: int) -> Iterator[Json]:
        """Give out this much as text, except for white space at its end, which markup may follow."""
        text, self._unread = self._space + self._unread[:length], self._unread[length:]
        body = text.rstrip() if self._markers else text
        self._space = text[len(body) :]
        if body.strip() and self._after_markup:
            body, self._after_markup = "\n" * (self._field in self._written) + body.lstrip("\n"), False
        elif self._after_markup:
            body, self._space = "", text
        if body:
            self._written.add(self._field)
            yield {self._field: body}


@cache
def _finder(markers: tuple[str, ...], final: bool) -> re.Pattern[str]:
    """Matches a marker or, while more text may come, the start of one at the end."""
    starts = [] if final else [marker[:length] for marker in markers for length in range(1, len(marker))]
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(rf"(?P<whole>{whole})|(?:{begun})\Z")


def message_of(deltas: Iterable[Json]) -> Message:
    """The assistant's message that these deltas add up to."""
    fields: dict[str, list] = {_CONTENT: [], _REASONING: [], "tool_calls": []}
    for delta in deltas:
        for name, value in delta.items():
            fields[name].append(value)
    calls = [{key: call[key] for key in ("id", "type", "function")} for (call,) in fields["tool_calls"]]
    extras = {_REASONING: "".join(fields[_REASONING]), "tool_calls": calls}
    content = "".join(fields[_CONTENT]) or (None if calls else "")
    return {"role": "assistant", _CONTENT: content} | {name: value for name, value in extras.items() if value}
