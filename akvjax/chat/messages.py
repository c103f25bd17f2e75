"""OpenAI's messages and tools, in all the shapes that clients send, brought to one."""

import json
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from akvjax.chat.embedded import read_json
from akvjax.errors import InputError

Json = dict[str, Any]
Message = Json
"""Once read, it has a role and a string as content, and no nulls. Its calls' arguments are parsed."""

_THINK_BLOCK = re.compile(r"(?P<tag>\s*<think>)?+(?P<reasoning>.*?)</think>\n*", re.DOTALL)
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_REASONING = "reasoning_content", "reasoning", "thinking"
_TOOL_NAME = re.compile(r'[^\s<>"\\]{1,256}')
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def read_messages(messages: Any, field: str = "messages") -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise InputError(f"{field} is {messages!r:.80}. Give a list of messages.", param=field)
    if not messages:
        raise InputError(f"{field} is empty. Give at least one.", param=field)
    return [_message(plain(message), f"{field}[{index}]") for index, message in enumerate(messages)]


def read_tools(tools: Any) -> list[Json]:
    names = set()
    for number, tool in enumerate(tools or ()):
        where = f"tools[{number}]"
        match tool:
            case {"function": {"name": str(name)} as function} if tool.get("type", "function") == "function":
                require_text(tool, where)
            case _:
                shape = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise InputError(f"{where} is {tool!r:.80}. Give it in the form {shape}.", param=where)
        if name in names or not _TOOL_NAME.fullmatch(name):
            problem = f"{where} is named {name!r:.80}. Give it a name of its own, with no spaces, quotes or brackets."
            raise InputError(problem, param=f"{where}.function.name")
        if not isinstance(function.get("parameters") or {}, dict):
            raise InputError(f"The parameters of {where} must be a JSON schema.", param=f"{where}.function.parameters")
        names.add(name)
    return list(tools or ())


def plain(message: Any) -> Any:
    """A message of the openai package as a dict. Anything else as it is."""
    return message.model_dump(exclude_none=True) if hasattr(message, "model_dump") else message


def require_text(value: Any, where: str) -> None:
    """Refuse what is not JSON of whole characters. That leaves half characters free to serve as marks."""
    try:
        (value if isinstance(value, str) else _as_json(value)).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise InputError(f"{where} has half of a character, {half!r}. Send valid Unicode.", param=where) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON: {error}.", param=where) from None


def valid_arguments(arguments: str) -> str:
    """Other servers pass a call's malformed arguments on, and then refuse them in the history."""
    try:
        read_json(arguments)
    except ValueError:
        return json.dumps({"not_valid_json": arguments})
    return arguments


def think_block(content: str, opened: bool) -> re.Match[str] | None:
    """The `reasoning` at the start of an assistant's content. If the prompt has `opened` the block, it needs no tag."""
    block = _THINK_BLOCK.match(content) if "</think>" in content else None
    return block if block and (opened or block["tag"]) else None


def calls_answered(messages: Sequence[Message]) -> dict[int, Json]:
    """The call that each tool result answers: by id among the last assistant's open calls, or else the first."""
    answered: dict[int, Json] = {}
    waiting: OrderedDict[int, Json] = OrderedDict()
    places: dict[str, deque[int]] = defaultdict(deque)  # in `waiting`, by id: that may repeat, and be any JSON
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = OrderedDict(enumerate(message.get("tool_calls") or ()))
            places.clear()
            for place, call in waiting.items():
                places[repr(call.get("id"))].append(place)
        elif message["role"] == "tool" and waiting:
            same_id = places[repr(message.get("tool_call_id"))] or places[repr(next(iter(waiting.values())).get("id"))]
            answered[index] = waiting.pop(same_id.popleft())
    return answered


def _message(message: Any, where: str) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} has the role {role!r:.80}. Use {', '.join(_ROLES)}.", param=f"{where}.role")
    if role != "assistant" and "content" not in message and message.keys() - {"role", "name", "tool_call_id"}:
        keys = ", ".join(map(str, message)).encode(errors="backslashreplace").decode()
        raise InputError(f"{where} has no content, only {keys:.80}. Add it.", param=f"{where}.content")
    for name, remedy in ("function_call", "Write it as tool_calls"), ("audio", "The model reads only text"):
        if message.get(name):
            raise InputError(f"{where} has {name}. {remedy}.", param=f"{where}.{name}")
    result = {key: value for key, value in message.items() if value is not None}
    content = "".join(_text(result.pop(name, ""), f"{where}.{name}") for name in ("content", "refusal"))
    reasonings = [_text(result.pop(name), f"{where}.{name}") for name in _REASONING if name in result]
    if calls := result.pop("tool_calls", None):
        if role != "assistant":
            raise InputError(f"{where} has tool_calls, which only an assistant can make.", param=f"{where}.tool_calls")
        result["tool_calls"] = _calls(calls, f"{where}.tool_calls")
    require_text(result, where)
    if any(reasonings):
        result["reasoning_content"] = next(filter(None, reasonings))
    return result | {"role": _ROLES[role], "content": content}


def _text(content: Any, where: str) -> str:
    if isinstance(content, list):
        content = "".join(_part(part, f"{where}[{number}]") for number, part in enumerate(content))
    if not isinstance(content, str):
        raise InputError(f"{where} is {content!r:.80}. Give a string, or a list of text parts.", param=where)
    require_text(content, where)
    return content


def _part(part: Any, where: str) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return text
    raise InputError(f'{where} is {part!r:.80}. The model reads only {{"type": "text", "text": ...}}.', param=where)


def _calls(calls: Any, where: str) -> list[Json]:
    result: list[Json] = []
    call: Any
    for call in map(plain, calls if isinstance(calls, list) else [None]):
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = function.get("arguments") or {}
            case _:
                raise InputError(f"{where} needs a list of calls, each with a function and its name.", param=where)
        try:
            arguments = read_json(arguments) if isinstance(arguments, str) else arguments
        except ValueError as error:
            problem = f"The arguments of {name!r:.80} in {where} are not JSON that can be read: {error}."
            raise InputError(problem, param=where) from None
        result.append({**call, "function": {"name": name, "arguments": {} if arguments is None else arguments}})
    return result
