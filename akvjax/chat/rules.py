"""`drop_rule`: the four rules of the paper's server, as operations on messages and on tokens within them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from akvjax.cache.history import Span
from akvjax.chat.messages import Json, Message, read_messages, think_block
from akvjax.chat.operations import MessageOperation, from_drop_message, read_index, require_keys, shaped
from akvjax.chat.prompt import Prompt
from akvjax.chat.selections import Selection
from akvjax.errors import InputError

MAX_SUBSTRINGS = 1024
"""For one message of a `text_drop`."""
MAX_SEARCH = 2**28
"""The characters that a `text_drop` may have to read in all. Each string is sought from the start of its message."""
_STRING_COST, _OCCURRENCE_COST = 2048, 64  # what these take besides, as characters

_KEYS = {
    "message_drop": ("drop_messages",),
    "thinking_drop": (),
    "text_drop": ("drop_messages",),
    "keep_text_drop": ("full_messages", "force"),
}


@dataclass(frozen=True)
class Rule:
    messages: list[Message]
    """Those to render."""
    whole: list[MessageOperation] = field(default_factory=list)
    parts: list[tuple[int, Selection]] = field(default_factory=list)
    """Text to drop, with the message after which it goes."""
    keeps_reasoning: bool = False
    abandoned: bool = False
    """Whether the request is to be a plain one instead."""

    def operations(self, prompt: Prompt) -> list[MessageOperation]:
        tokens, found = defaultdict[int, list[list[int]]](list), prompt.tokens_within([part for _, part in self.parts])
        for (after, _), spans in zip(self.parts, found, strict=True):
            tokens[after] += map(list, spans)
        partial = [MessageOperation(after=at, drop=[], reposition=False, drop_tokens=tokens[at]) for at in tokens]
        return self.whole + partial


def read_rule(rule: Any, messages: list[Message], opens_thinking: bool = False) -> Rule:
    """`opens_thinking` is whether the template's prompt writes the tag that opens a think block."""
    kind = shaped(rule, dict, "drop_rule", '{"type": "thinking_drop"}').get("type")
    if not isinstance(kind, str) or kind not in _KEYS:
        raise InputError(f"drop_rule.type is {kind!r:.80}. Use {', '.join(_KEYS)}.", param="drop_rule.type")
    require_keys(rule, ("type", *_KEYS[kind]), "drop_rule")
    for key in _KEYS[kind][:1]:
        if rule.get(key) is None:
            raise InputError(f"A {kind} needs drop_rule.{key}. Add it.", param=f"drop_rule.{key}")
    match kind:
        case "message_drop":
            return Rule(messages, list(from_drop_message(rule["drop_messages"], "drop_rule.drop_messages")))
        case "thinking_drop":
            parts = [(part.message, part) for part in _reasoning(messages, opens_thinking)]
            return Rule(messages, parts=parts, keeps_reasoning=True)
        case "text_drop":
            return _text_drop(rule["drop_messages"], messages)
    return _keep_text_drop(rule, messages)


def _reasoning(messages: list[Message], opened: bool) -> Iterator[Selection]:
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if reasoning := message.get("reasoning_content"):
            yield Selection(index, "reasoning_content", 0, len(reasoning))
        elif block := think_block(message["content"], opened):
            yield Selection(index, "content", *block.span("reasoning"))


def _text_drop(entries: Any, messages: list[Message]) -> Rule:
    name, example = "drop_rule.drop_messages", '{"role": "user", "content": "text to drop"}'
    if len(shaped(entries, list, name, f"[{example}]")) != len(messages):
        raise InputError(f"{name} has {len(entries)} entries for {len(messages)} messages. Give one each.", param=name)
    after = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    if after is None:
        raise InputError("A text_drop fires after the last user message, but there is none.", param="drop_rule")
    whole, parts, search = [], list[Selection](), 0
    for index, (entry, message) in enumerate(zip(entries, messages, strict=True)):
        where = f"{name}[{index}]"
        require_keys(entry := shaped(entry, dict, where, example), ("role", "content", "occurrence"), where)
        if str(entry.get("role")).lower().replace("developer", "system") != message["role"]:
            problem = f"{where}.role is {entry.get('role')!r:.80}, but that message's is {message['role']!r}."
            raise InputError(problem, param=f"{where}.role")
        content, sought = message["content"], _sought(entry, where)
        search += sum(_cost(content, text, occurrence) for text, occurrence in sought)
        if search > MAX_SEARCH:
            problem = f"{name} could take a search of more than {MAX_SEARCH} characters."
            raise InputError(f"{problem} Name fewer strings or earlier occurrences, or use drop_tokens.", param=name)
        spans = _merged([_find(content, text, occurrence, where) for text, occurrence in sought])
        if spans and index > after:
            problem = f"{where} drops text that comes after the last user message, where a text_drop fires."
            raise InputError(problem, param=f"{where}.content")
        if spans == [[0, len(content)]]:
            whole.append(index)
        else:
            parts += (Selection(index, "content", *span) for span in spans)
    return Rule(messages, [{"after": after, "drop": whole, "reposition": False}], [(after, part) for part in parts])


def _sought(entry: Json, where: str) -> list[tuple[str, int]]:
    """The strings that an entry names, each with which of its occurrences is meant."""
    texts, occurrences = entry.get("content") or [], entry.get("occurrence")
    if isinstance(texts, str):
        texts, occurrences = [texts], None if occurrences is None else [occurrences]
    if not isinstance(texts, list) or len(texts) > MAX_SUBSTRINGS or not all(isinstance(text, str) for text in texts):
        problem = f"{where}.content is {texts!r:.80}. Give null, a string, or a list of up to {MAX_SUBSTRINGS} strings."
        raise InputError(problem, param=f"{where}.content")
    occurrences = [1] * len(texts) if occurrences is None else occurrences
    if not isinstance(occurrences, list) or len(occurrences) != len(texts):
        raise InputError(f"{where}.occurrence needs one number for each string.", param=f"{where}.occurrence")
    pairs = zip(texts, occurrences, strict=True)
    return [(text, read_index(number, f"{where}.occurrence", lenient=True, first=1)) for text, number in pairs if text]


def _cost(content: str, text: str, occurrence: int) -> int:
    return _STRING_COST + len(content) + min(occurrence, len(content)) * (_OCCURRENCE_COST + len(text))


def _find(content: str, text: str, occurrence: int, where: str) -> Span:
    at = -1
    for count in range(occurrence):
        if (at := content.find(text, at + 1)) < 0:
            problem = f"{where} asks for occurrence {occurrence} of {text!r:.80}, but that message has {count}."
            raise InputError(problem, param=f"{where}.content")
    return at, at + len(text)


def _merged(spans: list[Span]) -> list[list[int]]:
    """In order, with those that touch made one."""
    merged: list[list[int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


def _keep_text_drop(rule: Json, kept: list[Message]) -> Rule:
    messages = read_messages(rule["full_messages"], "drop_rule.full_messages")
    force, left, whole, parts = shaped(rule.get("force"), bool, "drop_rule.force", "true"), list(kept), [], []
    for index, message in reversed(list(enumerate(messages))):
        if not left or (at := _place_in(message, left[-1])) is None:
            whole.append(index)
            continue
        match = left.pop()
        parts.append(Selection(index, "content", 0, at))
        parts.append(Selection(index, "content", at + len(match["content"]), len(message["content"])))
        if "reasoning_content" not in match:
            parts.append(Selection(index, "reasoning_content", 0, len(message.get("reasoning_content", ""))))
    if left and force:
        return Rule(kept, abandoned=True)
    if left:
        raise InputError(
            f"messages[{len(left) - 1}] is not part of any message of drop_rule.full_messages that it could be, going "
            "from the last. Shorten or remove messages without other edits, or set force for a plain request.",
            param="drop_rule.full_messages",
        )
    after = len(messages) - 1
    return Rule(messages, [{"after": after, "drop": whole, "reposition": False}], [(after, part) for part in parts])


def _place_in(full: Message, kept: Message) -> int | None:
    """Where the kept content last occurs in the full message's, if the one message can be part of the other."""
    same = all(kept.get(key) == full.get(key) for key in ("role", "name", "tool_calls", "tool_call_id"))
    room = len(full["content"]) - len(kept["content"])
    if not same or room < 0 or kept.get("reasoning_content") not in (None, full.get("reasoning_content")):
        return None
    from_end = full["content"][::-1].find(kept["content"][::-1])  # `rfind` can take quadratic time, and `find` cannot
    return room - from_end if from_end >= 0 else None
