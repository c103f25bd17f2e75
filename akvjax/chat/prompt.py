"""`Prompt`: one rendered conversation, with the tokens that each message owns."""

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from akvjax.cache.history import Edit, History, Span
from akvjax.chat.dialect import Dialect
from akvjax.chat.encoder import MARK, Encoder
from akvjax.chat.messages import Json, Message, think_block
from akvjax.chat.operations import MessageOperation, droppable
from akvjax.chat.parser import Parser, Thinking
from akvjax.chat.selections import Located, Selection, locate, text_of
from akvjax.errors import InputError


class Prompt:
    """The prompt for the assistant's next turn. `ChatTemplate.prompt` makes one, in three renders at most."""

    def __init__(
        self, dialect: Dialect, encoder: Encoder, messages: list[Message], tools: list[Json], variables: Json, salt: str
    ) -> None:
        self.messages, self.tools, self.family = messages, tools, dialect.family
        self._dialect, self._variables = dialect, dialect.read_variables(variables)
        self._text, self._starts, self._end = dialect.render(messages, tools, self._variables)
        self._outside, self._exact = self._find_outside_loops()
        self._tokens = encoder.encode(self._text, salt)
        self.ids = self._tokens.ids
        self._spans: list[range] | None = None

    @property
    def spans(self) -> list[range]:
        """The token indices that each message owns. A preamble and the generation prompt belong to none."""
        if self._spans is None:  # in Python 3.11, `cached_property` would make other prompts wait for this one
            edges = self._edges()
            if not self._exact or any(later < earlier for earlier, later in pairwise(edges)):
                raise _cannot_tell_apart()
            # A token that straddles two messages goes with its first character.
            self._spans = [range(*span) for span in pairwise(map(self._tokens.before, edges))]
        return self._spans

    @property
    def thinking(self) -> Thinking:
        opening, closing, _ = self.family.think
        tail = self._text[-100:].replace(MARK, "").rstrip()
        if not self._dialect.thinks or tail.endswith(closing):
            return Thinking.NO
        return Thinking.BEGUN if tail.endswith(opening) else Thinking.MAYBE

    def parser(self, calls: bool = True, parallel: bool = True) -> Parser:
        """What reads the model's reply to this prompt."""
        return Parser(self.family, self.thinking, self.tools if calls else [], parallel)

    def history(self, operations: Sequence[MessageOperation] = ()) -> History:
        return History().extend(self.ids, self.edits(operations))

    def edits(self, operations: Sequence[MessageOperation]) -> list[Edit]:
        """Operations on messages, as operations on tokens."""
        edits = []
        for operation in operations:
            at, parts = self.spans[operation["after"]].stop, operation.get("drop_tokens", [])
            if any(stop > at for _, stop in parts):
                late = f"drop_tokens goes past the end of message {operation['after']}, at token {at}. Drop them later."
                raise InputError(late, param="cache")
            whole = [droppable(self.spans[index]) for index in operation["drop"]]
            spans = [(span.start, span.stop) for span in whole if span] + [(start, stop) for start, stop in parts]
            edits.append(Edit(at, spans, operation["reposition"]))
        return [edit for at, group in groupby(edits, lambda edit: edit.at) for edit in _together(at, list(group))]

    def tokens_within(self, selections: list[Selection]) -> list[list[Span]]:
        """For each selection, the tokens that lie wholly inside it."""
        located, exact = self._locate(selections)
        if not exact:
            raise _cannot_tell_apart()
        before = self._tokens.before
        tokens = [[(before(low), before(high, wholly=True)) for low, high in stretches] for stretches in located]
        return [[(start, stop) for start, stop in spans if start < stop] for spans in tokens]

    def omitted(self) -> list[list[str]]:
        """For each message, the fields that the template left out, such as an earlier turn's reasoning."""
        selections, names = [], []
        for whole in self._whole(range(len(self.messages)), "reasoning_content", "content"):
            message = self.messages[whole.message]
            thinks = message["role"] == "assistant" and whole.field == "content"
            if thinks and (block := think_block(message["content"], self._dialect.opens_thinking)):
                parts = {"reasoning_content": block.span("reasoning"), "content": (block.end(), whole.stop)}
            else:
                parts = {whole.field: (0, whole.stop)}
            for name, (start, stop) in parts.items():
                if message[whole.field][start:stop].strip():
                    selections.append(whole._replace(start=start, stop=stop))
                    names.append(name)
        fields: list[list[str]] = [[] for _ in self.messages]
        for selection, name, stretches in zip(selections, names, self._locate(selections).spans, strict=True):
            fields[selection.message] += [name] * (not stretches)
        return fields

    def _whole(self, indices: Iterable[int], *fields: str) -> list[Selection]:
        texts = ((index, field, text_of(self.messages[index], field)) for index in indices for field in fields)
        return [Selection(index, field, 0, len(text)) for index, field, text in texts if text.strip()]

    def _locate(self, selections: list[Selection]) -> Located:
        def render(messages: list[Message]) -> str:
            return self._dialect.render(messages, self.tools, self._variables).text

        return locate(selections, self.messages, render, self._text)

    def _find_outside_loops(self) -> tuple[dict[int, Span], bool]:
        """Where the text is of each message that no loop wrote, such as a system message. It must be somewhere."""
        outside, first = {*range(len(self.messages))} - self._starts.keys(), self.messages[0]
        if (
            first["role"] == "system"
            and first["content"].strip() in self._text[: min(self._starts.values(), default=0)]
        ):
            outside.discard(0)  # it owns all that comes before the loops, so this saves the usual second render
        selections = self._whole(sorted(outside), "content", "tool_calls")
        located, exact = self._locate(selections)
        found: dict[int, list[int]] = {}
        for (index, field, *_), stretches in zip(selections, located, strict=True):
            if not stretches and exact:
                where = f"messages[{index}].{field}"
                problem = f"This model's chat template would leave out {where}. Move it, or give it another role."
                raise InputError(problem, param=where)
            found.setdefault(index, []).extend(edge for stretch in stretches for edge in stretch)
        return {index: (min(edges), max(edges)) for index, edges in found.items() if edges}, exact

    def _edges(self) -> list[int]:
        """Where in the text each message starts, and the last one ends."""
        text, footer, ending = self._text, self._dialect.footer, self._dialect.generation_prompt
        starts, written = dict[int, int](), 0  # `written` is the end of the last text found outside the loops
        opening = next(
            (n for n, message in enumerate(self.messages) if message["role"] != "system"), len(self.messages)
        )
        for index, message in enumerate(self.messages):
            if index == 0 and message["role"] == "system":
                starts[index] = 0
            elif index in self._starts:  # some templates write the system message inside the next one
                starts[index] = max(self._starts[index], written if index - 1 in self._outside else 0)
            elif index in self._outside and self.tools and index <= opening:
                # Llama 3 lists the tools in the first user message, and they must outlive it.
                starts[index] = self._outside[index][0]
            elif index in self._outside:
                starts[index] = self._start_outside_loops(index, max(written, starts.get(index - 1, 0)))
            written = self._outside.get(index, (0, written))[1]
        if ending and text.endswith(ending):
            edges = [len(text) - len(ending)]
        elif written > self._end and (closing := text.find(footer, written)) >= 0:
            edges = [closing + len(footer)]
        else:
            edges = [max(self._end, written)]
        for index in reversed(range(len(self.messages))):  # an empty message may have left no trace
            edges.append(starts.get(index, edges[-1]))
        return edges[::-1]

    def _start_outside_loops(self, index: int, earliest: int) -> int:
        """After the footer of the message before, or else at its own text."""
        begins, footer = self._outside[index][0], self._dialect.footer
        if footer and (at := self._text.rfind(footer, earliest, begins)) >= 0:
            return at + len(footer)
        return begins if index else 0


def _together(at: int, edits: list[Edit]) -> list[Edit]:
    """Edits at one index, as after empty messages. One by one, `History` would merge each with all before it."""
    cut = max((number + 1 for number, edit in enumerate(edits) if edit.repos), default=0)
    parts = (edits[:cut], True), (edits[cut:], False)
    return [Edit(at, [span for edit in part for span in edit.spans], repos) for part, repos in parts if part]


def _cannot_tell_apart() -> InputError:
    return InputError(
        "Messages cannot be told apart in this model's chat template, which writes them out of order or rewrites their "
        "text. Send the request without cache operations, or without its system message.",
        param="messages",
    )
