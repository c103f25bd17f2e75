"""Runs a chat template, noting which message each turn of its loops is about. The text is the template's own."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from akvjax.chat.messages import Json, Message
from akvjax.errors import TOO_LONG, InputError

MAX_CHARACTERS = 2**25
"""Of a prompt. A template can make much of little, as by writing a long name again at each result."""

_TRACE = "the trace"  # a variable and a filter that no template can spell
_TESTS = "startswith", "endswith"  # their arguments are compared with a message's text, and never written


class Rendering(NamedTuple):
    text: str
    starts: dict[int, int]
    """For each message that a loop wrote, by its place in the list, where its text starts."""
    end: int
    """Where the text of the last of them ends."""


class Renderer:
    """`mark` is applied to all text that is the template's own."""

    def __init__(self, source: str, mark: Callable[[str], str]) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template  # seconds to import

        environment = _compile_jinja_template("").environment.overlay()  # its sandbox, filters and tags
        environment.filters = environment.filters | {_TRACE: _note}
        environment.is_safe_attribute = _by_type(environment.is_safe_attribute)
        tree = environment.parse(source)
        for text in tree.find_all(nodes.TemplateData):
            text.data = mark(text.data)
        tests = [call for call in tree.find_all(nodes.Call) if getattr(call.node, "attr", "") in _TESTS]
        compared = {id(constant) for call in tests for constant in call.find_all(nodes.Const)}
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str) and id(constant) not in compared:
                constant.value = mark(constant.value)
        self.reserved = {"messages", "tools", "documents", "add_generation_prompt", _TRACE, *environment.globals}
        self._template = environment.from_string(_TraceLoops().visit(tree).set_lineno(1).set_environment(environment))

    def render(self, messages: list[Message], variables: Json) -> Rendering:
        trace = _Trace(messages)
        chunks, offsets = trace.chunks, [0]
        for chunk in self._template.generate(variables | {"messages": messages, _TRACE: trace}):
            chunks.append(chunk)
            offsets.append(offsets[-1] + len(chunk))
            if offsets[-1] > MAX_CHARACTERS:
                problem = f"{TOO_LONG} The prompt has more than {MAX_CHARACTERS} characters. Send less."
                raise InputError(problem, param="messages", code="context_length_exceeded")
        starts, end = dict[int, int](), 0
        for (first, owner), (stop, _) in pairwise(trace.changes):
            if owner is not None and any(chunk.strip() for chunk in chunks[first:stop]):
                # A line break that the template puts before a message is the separator of the one before.
                separator = len(chunks[first]) - len(chunks[first].lstrip("\n"))
                starts.setdefault(owner, offsets[first] + separator)
                end = offsets[stop]
        return Rendering("".join(chunks), starts, end)


class _Trace:
    def __init__(self, messages: list[Message]) -> None:
        self._places = {id(message): place for place, message in enumerate(messages)}
        self._owners: list[int | None] = [None]  # one for each loop under way
        self.chunks: list[str] = []
        self.changes: list[tuple[int, int | None]] = [(0, None)]
        """From how many chunks on, the output is about which message."""

    def note(self, event: str, item: Any) -> None:
        if event == "enter":
            self._owners.append(self._owners[-1])
        elif event == "turn":
            self._owners[-1] = self._places.get(id(item), self._owners[-2])
        else:
            self._owners.pop()
        if self._owners[-1] != self.changes[-1][1]:
            self.changes.append((len(self.chunks), self._owners[-1]))


def _by_type(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """The sandbox goes by an object's type and the attribute's name alone, yet asking it takes half of a render."""
    known: dict[tuple[type, str], bool] = {}

    def remembered(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in known:
            known[key] = is_safe(owner, name, value)
        return known[key]

    return remembered


@pass_context
def _note(context: Context, item: Any, event: str) -> None:
    context[_TRACE].note(event, item)


class _TraceLoops(NodeTransformer):
    def visit_Macro(self, macro: nodes.Macro) -> nodes.Macro:
        """A macro's output comes all at once, so its loops say nothing about where a message is."""
        return macro

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        def note(event: str, item: nodes.Expr) -> nodes.Node:
            return nodes.ExprStmt(nodes.Filter(item, _TRACE, [nodes.Const(event)], [], None, None))

        self.generic_visit(loop)
        if not isinstance(loop.target, nodes.Name) or not loop.find(nodes.Output):
            return [loop]
        loop.body.insert(0, note("turn", nodes.Name(loop.target.name, "load")))
        return [note("enter", nodes.Const(None)), loop, note("leave", nodes.Const(None))]
