"""A reply's text as reasoning, content and tool calls. However the text is cut into pieces, the result is the same."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import cache

from akvjax.chat.calls import BlockReader, Call
from akvjax.chat.families import Family
from akvjax.chat.messages import Json, Message

MAX_MALFORMED = 32
"""After so many blocks that are not calls, the rest are text too. Each may have been read to the reply's end."""

_CONTENT, _REASONING = "content", "reasoning_content"
_MOST_REREADS = 16  # how many times over a stream's length may go on blocks that turn out to be still open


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
        self._blocks = BlockReader(family, tools)
        self._openers = (family.openers or (family.opening.strip(),)) if tools else ()
        think = family.think[:1] if thinking is Thinking.MAYBE else ()
        self._first_markers = (*think, *self._openers, *family.skipped)
        # After text, a think tag is text too, unless the family puts all of its text in sections.
        self._later_markers = (*think * bool(family.answer), *self._openers * family.after_text, *family.skipped)
        self._field = _REASONING if thinking is Thinking.BEGUN else _CONTENT
        self._after_markup = thinking is Thinking.BEGUN
        self._unread: list[str] = []
        self._space: list[str] = []  # read, but held back since markup may follow
        self._written = set[str]()  # the fields that have text
        self._length, self._recent = 0, ""  # of the text so far, and its end
        self._in_block = False  # whether the unread text starts with an open block
        self._may_have_closed = False  # whether a closing tag has come since that was last tried
        self._reread, self._malformed = 0, 0
        self.calls = 0
        self.is_quoted: Callable[[str, int], bool] = lambda markup, at: False
        """Whether the markup that starts at this place in the whole text is to stay text."""

    @property
    def done(self) -> bool:
        """Whether the reply has made the one call that it may."""
        return self.calls > 0 and not self._parallel

    def push(self, text: str) -> list[Json]:
        closing = self._family.closing.strip()
        self._unread.append(text)
        self._length += len(text)
        if closing:
            self._recent = self._recent[1 - len(closing) :] + text
            self._may_have_closed |= closing in self._recent
        worth_a_try = self._may_have_closed and self._reread <= _MOST_REREADS * self._length
        return [] if self._in_block and not worth_a_try else list(self._read(final=False))

    def finish(self, text: str = "") -> list[Json]:
        """The deltas for the last of the text, and for whatever was held back."""
        self._unread.append(text)
        self._length += len(text)
        deltas, space = list(self._read(final=True)), "".join(self._space)
        return deltas + [{self._field: space}] * bool(space and not self._after_markup)

    def parse(self, text: str) -> Message:
        """A whole reply as an assistant's message."""
        return message_of(self.finish(text))

    @property
    def _markers(self) -> tuple[str, ...]:
        if self._field == _REASONING:
            return self._family.think[1:2]
        return self._later_markers if _CONTENT in self._written else self._first_markers

    def _read(self, final: bool) -> Iterator[Json]:
        text, at = "".join(self._unread), 0
        self._in_block = self._may_have_closed = False
        while at < len(text) and not self.done:
            markers = self._markers
            found = _finder(markers, final).search(text, at)
            yield from self._write(text[at : (at := found.start() if found else len(text))])
            if not found or markers != self._markers:
                continue
            if not (marker := found["whole"]):
                break
            end = found.end()
            if self.is_quoted(marker, self._length - len(text) + at):
                yield from self._write(marker)
            elif marker not in self._openers:
                yield from self._pass_markup()
                self._field = _REASONING if marker == self._family.think[0] else _CONTENT
            elif self._malformed < MAX_MALFORMED and (block := self._blocks.read(text, found.span(), final)):
                calls, end = block
                yield from self._pass_markup()
                yield from map(self._call, calls if self._parallel else calls[:1])
            elif final:  # only now is a block known to be malformed, so the count is the same for any pieces
                self._malformed += 1
                yield from self._write(marker)
            else:
                self._in_block, self._reread = True, self._reread + len(text) - at
                break
            at = end
        self._unread = [] if self.done else [text[at:]]

    def _call(self, call: Call) -> Json:
        self.calls += 1
        heading = {"index": self.calls - 1, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        return {"tool_calls": [heading | {"function": call._asdict()}]}

    def _pass_markup(self) -> Iterator[Json]:
        """Spaces that end the line before it are still text, or the next prompt would differ."""
        spaces = "".join(self._space).partition("\n")[0]
        if spaces and self._field in self._written and not self._after_markup:
            yield {self._field: spaces}
        self._space, self._after_markup = [], True

    def _write(self, text: str) -> Iterator[Json]:
        """Give this out, except for white space at its end, which markup may follow."""
        self._space.append(text)
        if not text.strip() and (self._markers or self._after_markup):
            return
        text = "".join(self._space)
        body = text.rstrip() if self._markers else text
        self._space = [text[len(body) :]]
        if self._after_markup:
            body, self._after_markup = "\n" * (self._field in self._written) + body.lstrip("\n"), False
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
