"""The cache as a tool: selectors that drop what the model asks them to."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from akvjax.agent.context import Context
from akvjax.chat.messages import Json

MAX_TARGETS = 64
LABEL = "[message_id: {}]\n"
"""What each result starts with, so that the model can name it."""

_VERDICTS = "failed", "irrelevant", "resolved"
_ID = {"type": "integer", "description": "The message_id at the start of an earlier tool result."}


class Request(NamedTuple):
    """A valid call to a cache tool."""

    notes: dict[int, str]
    """The results to drop, each with the answer for a repeat of its call, if that is to have one."""
    reposition: bool


class CacheTool:
    name: ClassVar[str]
    description: ClassVar[str]
    field: ClassVar[str]
    """The argument that lists the targets."""
    item: ClassVar[Json]

    def __call__(self, context: Context) -> list[int]:
        return sorted(context.requested)

    @property
    def schema(self) -> Json:
        """Its entry in a request's `tools`."""
        properties = {
            self.field: {"type": "array", "items": self.item, "minItems": 1, "maxItems": MAX_TARGETS},
            "reposition": {"type": "boolean", "description": "Also close the gaps, to make room for a long task."},
        }
        parameters = {"type": "object", "properties": properties, "required": [self.field]}
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": parameters},
        }

    def answer(self, context: Context, call: Json) -> str | None:
        """The result of a call to this tool, or of a repeat that it has a note on. None for any other call."""
        if call["name"] != self.name:
            return context.notes.get(_key(call))
        if isinstance(request := self._read(context, call["arguments"]), Request):
            return f"Dropping messages {list(request.notes)}."
        valid = [index for index in context.candidates() if index not in context.requested]
        return f"Error: nothing was dropped. {request} Valid message ids: {valid}."

    def observe(self, context: Context) -> None:
        """Take note if the newest message answers a valid call to this tool."""
        call = context.call_of(context.now)
        if not call or call["name"] != self.name or isinstance(request := self._read(context, call["arguments"]), str):
            return
        context.requested.update(request.notes)
        context.repos_requested |= request.reposition
        for index, note in request.notes.items():
            if note and (dropped := context.call_of(index)) and dropped["name"] != self.name:
                context.notes[_key(dropped)] = note

    def _read(self, context: Context, arguments: Any) -> Request | str:
        """The request, or why all of it is rejected."""
        items = arguments.get(self.field) if isinstance(arguments, dict) else None
        if not isinstance(items, list) or not 1 <= len(items) <= MAX_TARGETS:
            return f"{self.field} must be a list of 1 to {MAX_TARGETS} items."
        if not isinstance(reposition := arguments.get("reposition") or False, bool):
            return "reposition must be true or false."
        if None in (targets := list(map(self._target, items))):
            return f"Each of {self.field} must follow this schema: {json.dumps(self.item)}."
        notes = dict(filter(None, targets))
        if bad := [index for index in notes if not context.is_candidate(index) or index in context.requested]:
            return f"Message {bad[0]} is not an earlier tool result that is still visible."
        return Request(notes, reposition)

    def _target(self, item: Any) -> tuple[int, str] | None:
        """An item's message and note, or None if it is malformed."""
        return (item, "") if type(item) is int else None


@dataclass(frozen=True)
class DropContext(CacheTool):
    name = "drop_context"
    description = "Remove earlier tool results that you no longer need from your context. You cannot read them again."
    field = "message_ids"
    item = _ID


@dataclass(frozen=True)
class SemanticDrop(CacheTool):
    name = "semantic_drop"
    description = (
        "Remove earlier tool results from your context, saying why: the attempt failed, it is irrelevant, or its "
        "question is resolved. Put what you must remember in the reason, since you cannot read them again."
    )
    field = "paths"
    item: ClassVar[Json] = {
        "type": "object",
        "properties": {
            "message_id": _ID,
            "verdict": {"type": "string", "enum": list(_VERDICTS)},
            "reason": {"type": "string"},
        },
        "required": ["message_id", "verdict", "reason"],
    }

    def _target(self, item: Any) -> tuple[int, str] | None:
        match item:
            case {"message_id": index, "verdict": verdict, "reason": str(why)} if (
                type(index) is int and verdict in _VERDICTS
            ):
                return (
                    index,
                    "" if verdict == "irrelevant" else f"Not run again. You noted this call as {verdict}: {why}",
                )
        return None


drop_context, semantic_drop = DropContext(), SemanticDrop()


def _key(call: Json) -> str:
    return json.dumps(call, sort_keys=True)
