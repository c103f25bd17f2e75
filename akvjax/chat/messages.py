"""OpenAI's messages, in all the shapes that clients send, brought to the one that chat templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from akvjax.errors import InputError

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_THINK_BLOCK = re.compile(r"(?:\s*<think>)?+\n*+(.*?)</think>\n*", re.DOTALL)  # a prompt may have opened it
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def normalise(message: Any, where: str, template: str, control_tokens: list[str]) -> Message:
    """One message, for the template with this source. `where` names it in errors."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} has the role {role!r:.80}. Use {', '.join(_ROLES)}.", param=f"{where}.role")
    if role != "assistant" and "content" not in message:
        raise InputError(f"{where} has no content, only {', '.join(message):.80}. Add it.", param=f"{where}.content")
    if message.get("function_call"):
        raise InputError(f"{where} has a function_call. Write it as tool_calls.", param=f"{where}.function_call")
    result = {key: value for key, value in message.items() if value is not None}
    result |= {"role": _ROLES[role], "content": _text(message.get("content"), f"{where}.content")}
    if half := _HALF_CHARACTER.search(result["content"]):
        raise InputError(f"{where} has half of a character, {half[0]!r}. Send valid Unicode.", param=f"{where}.content")
    calls = _calls(result.pop("tool_calls", []), f"{where}.tool_calls")
    if calls and "tool_calls" in template:
        _require_plain_keys(calls, control_tokens, f"{where}.tool_calls")
        result["tool_calls"] = calls
    elif calls:  # the template would leave them out, so they are written as Qwen's would write them
        blocks = [f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls]
        result["content"] = "\n".join(filter(None, [result["content"], *blocks]))
    # Such a template takes a think block out of the content itself, but cannot once the tags are escaped as text.
    splits_reasoning = role == "assistant" and "reasoning_content" in template and "reasoning_content" not in result
    if splits_reasoning and (block := _THINK_BLOCK.match(result["content"])):
        result |= {"reasoning_content": block[1].rstrip("\n"), "content": result["content"][block.end() :]}
    return result


def _text(content: Any, where: str) -> str:
    match content:
        case None | str():
            return content or ""
        case list():
            return "".join(_part(part, f"{where}[{number}]") for number, part in enumerate(content))
    raise InputError(f"{where} is {content!r:.80}. Give a string, or a list of text parts.", param=where)


def _part(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InputError(f'{where} is {part!r:.80}. The model reads only {{"type": "text", "text": ...}}.', param=where)


def _calls(calls: Any, where: str) -> list[Message]:
    result: list[Message] = []
    call: Any
    for call in calls if isinstance(calls, list) else [None]:
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = function.get("arguments") or {}
            case _:
                raise InputError(f"{where} needs a list of calls, each with a function and its name.", param=where)
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise InputError(f"The arguments of {name!r} in {where} are not JSON: {error}.", param=where) from None
        result.append({**call, "function": {"name": name, "arguments": arguments}})
    return result


def _require_plain_keys(calls: list[Message], control_tokens: list[str], where: str) -> None:
    """transformers keeps control tokens as text in the values of a call's arguments, but not in their keys."""
    pending: list[Any] = [calls]
    while pending:
        if isinstance(value := pending.pop(), Mapping):
            keys = " ".join(map(str, value))
            if found := [token for token in control_tokens if token in keys]:
                raise InputError(f"A key in {where} has the control token {found[0]}. Rename it.", param=where)
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
