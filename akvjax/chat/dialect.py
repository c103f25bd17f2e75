"""What one chat template can write, found by trying it, and messages put so that it leaves nothing out."""

import json
from bisect import bisect_left
from datetime import datetime
from typing import Any, NamedTuple

from akvjax.chat.encoder import MARK, Encoder
from akvjax.chat.families import PLAIN, family_of
from akvjax.chat.messages import Json, Message, calls_answered, require_text, think_block
from akvjax.chat.renderer import Renderer, Rendering
from akvjax.chat.rewrites import PRESERVE, rewritten, variables_for
from akvjax.errors import InputError

ALL_REASONING = "all reasoning"
"""A variable that writes reasoning as a think block, where the model has none of its own and its template no place."""

MAX_VARIABLE_CHARACTERS = 2**16
"""Of a request's variables, as JSON. A template may go through them at each message."""

_PLAIN_TOOLS = """You can call functions. You have access to the following tools:
<tools>
{tools}
</tools>

When a tool helps, your output must follow this format exactly:
<tool_call>
{{"name": "func_name", "arguments": {{"argument1": "value1", "argument2": "value2"}}}}
</tool_call>
Once you have the result, answer in words."""


class Abilities(NamedTuple):
    """Whether the template writes each of these."""

    tools: bool
    tools_with_only_a_name: bool
    calls: bool
    parallel_calls: bool
    text_with_calls: bool
    text_and_reasoning_with_calls: bool
    results: bool
    results_of_no_call: bool
    system_message: bool
    later_system_messages: bool
    user_messages_in_a_row: bool
    reasoning: bool
    earlier_reasoning_if_asked: bool


class Dialect:
    def __init__(self, source: str, encoder: Encoder, special_tokens: dict[str, str]) -> None:
        self._mark, self._renderer = encoder.mark, Renderer(rewritten(source), encoder.mark)
        self._special_tokens = {name: encoder.mark(token) for name, token in special_tokens.items()}
        self._now = datetime.now()  # a date that moved on would change every prompt's start at midnight
        user, answer = {"role": "user", "content": "<1>"}, {"role": "assistant", "content": "<2>"}
        calls = [{"id": f"abcdefgh{n}", "function": {"name": f"tool_{n}", "arguments": {"a": "b"}}} for n in "34"]
        calling, thought = answer | {"tool_calls": calls[:1]}, {"reasoning_content": "<5>", "thinking": "<5>"}
        result = {"role": "tool", "content": "<6>", "tool_call_id": calls[0]["id"]}
        bare, system = {"type": "function", "function": {"name": "tool_7"}}, {"role": "system", "content": "<8>"}
        called = self._try([user, calling | {"content": ""}, result])
        self.family = family_of(called.replace(MARK, ""), "tool_3")
        self._can = Abilities(
            tools=self.family is not PLAIN and "tool_7" in self._try([user], tools=[_filled(bare)]),
            tools_with_only_a_name="tool_7" in self._try([user], tools=[bare]),
            calls="tool_3" in called,
            parallel_calls="tool_4" in self._try([user, answer | {"tool_calls": calls}, result]),
            text_with_calls="<2>" in self._try([user, calling, result]),
            text_and_reasoning_with_calls="<2>" in self._try([user, calling | thought, result]),
            results="<6>" in called,
            results_of_no_call="<6>" in self._try([user, answer, result, answer, user]),
            system_message="<8>" in self._try([system, user]),
            user_messages_in_a_row="<1>" in self._try([user, user]),
            later_system_messages="<8>" in self._try([user, answer, system, user]),
            reasoning="<5>" in self._try([user, calling | thought | {"content": ""}, result]),
            earlier_reasoning_if_asked="<5>" in self._try([user, answer | thought, user], **{PRESERVE: True}),
        )
        self.thinks = self._can.reasoning or self.family.think[1] in source
        """Whether the model writes reasoning before its answer."""
        closed, opened = self._try([user], add_generation_prompt=False), self._try([user])
        self.footer = closed.partition("<1>")[2]
        """What follows a message's content."""
        self.generation_prompt = opened.removeprefix(closed) if opened.startswith(closed) else ""
        self.opens_thinking = opened.rstrip().endswith(self.family.think[0])

    def read_variables(self, variables: Json) -> Json:
        """A request's own variables for the template, checked."""
        require_text(variables, "chat_template_kwargs")
        if (size := len(json.dumps(variables, ensure_ascii=False))) > MAX_VARIABLE_CHARACTERS:
            problem = f"chat_template_kwargs has {size} characters, but the limit is {MAX_VARIABLE_CHARACTERS}."
            raise InputError(f"{problem} Put long text in a message.", param="chat_template_kwargs")
        variables = {name: value for name, value in variables.items() if value is not None}
        for name, value in variables.items():
            where = f"chat_template_kwargs.{name}"
            if name in self._renderer.reserved or name in self._special_tokens or name == "chat_template":
                raise InputError(f"{where} cannot be set by a request. Leave it out.", param=where)
            if name in (PRESERVE, "enable_thinking") and not isinstance(value, bool):
                raise InputError(f"{where} is {value!r:.80}. Give true or false.", param=where)
        try:
            now = datetime.fromisoformat(variables["date"]) if "date" in variables else self._now
        except (TypeError, ValueError):
            where = "chat_template_kwargs.date"
            raise InputError(f"{where} is {variables['date']!r:.80}. Write it as 2027-01-31.", param=where) from None
        return variables | {"strftime_now": lambda format: now.strftime(format)}

    def render(self, messages: list[Message], tools: list[Json], variables: Json) -> Rendering:
        """The prompt's text. Its `starts` go by the index in `messages`, however those had to be split."""
        adapted = self._adapt(messages, tools, variables.get(PRESERVE if self.thinks else ALL_REASONING, False))
        tools = tools if self._can.tools_with_only_a_name else list(map(_filled, tools))
        offered = {"tools": tools} if tools and self._can.tools else {}
        try:
            rendering = self._run([message for _, message in adapted], variables | offered)
        except InputError:
            raise
        except Exception as error:  # a template can raise anything
            number = self._rejected(offered.get("tools", []), variables)
            where, what = ("messages", "these messages") if number is None else (f"tools[{number}]",) * 2
            reason = str(error).encode(errors="ignore").decode()  # without marks
            raise InputError(f"The chat template rejects {what}: {reason:.300}", param=where) from error
        firsts = {index: place for place, (index, _) in reversed(list(enumerate(adapted))) if index is not None}
        starts = {index: rendering.starts[place] for index, place in firsts.items() if place in rendering.starts}
        return rendering._replace(starts=starts)

    def _run(self, messages: list[Message], variables: Json) -> Rendering:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self._special_tokens}
        return self._renderer.render(messages, defaults | variables | variables_for(messages))

    def _try(self, messages: list[Message], /, **variables: Any) -> str:
        try:
            return self._run(messages, variables).text
        except Exception:
            return ""

    def _rejected(self, tools: list[Json], variables: Json) -> int | None:
        """The first of the tools on which the template fails."""

        def fails(count: int) -> bool:
            return not self._try([{"role": "user", "content": "?"}], **variables, tools=tools[:count] or None)

        count = bisect_left(range(len(tools) + 1), True, key=fails)
        return count - 1 if 0 < count <= len(tools) else None

    def _adapt(self, messages: list[Message], tools: list[Json], preserve: bool) -> list[tuple[int | None, Message]]:
        """The messages that the template gets, each with the index of the one that it comes from."""
        can, called = self._can, False
        answered = {} if can.parallel_calls else calls_answered(messages)
        own_calls = can.calls and not (tools and self.family is PLAIN)
        adapted: list[tuple[int | None, Message]] = []
        for index, message in enumerate(messages):
            parts, role = [dict(message)], message["role"]
            if role == "assistant":
                parts = self._split(self._with_reasoning(parts[0], preserve), own_calls)
                called = "tool_calls" in parts[-1]
            elif role == "tool" and not (can.results if called else can.results_of_no_call):
                parts[0] |= {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            elif role == "tool" and not can.parallel_calls:
                parts[0]["name"] = answered[index]["function"]["name"] if index in answered else message.get("name")
            adapted += ((index, part) for part in parts)
        if tools and not can.tools:
            if messages[0]["role"] != "system":
                adapted.insert(0, (None, {"role": "system", "content": ""}))
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = adapted[0][1]
            system["content"] = _joined("\n\n", system["content"], self._mark(_PLAIN_TOOLS).format(tools=listed))
        return self._in_allowed_roles(adapted)

    def _in_allowed_roles(self, adapted: list[tuple[int | None, Message]]) -> list[tuple[int | None, Message]]:
        can, result, texts = self._can, list[tuple[int | None, Message]](), list[list[str]]()
        for index, message in adapted:
            if message["role"] == "system" and not (can.later_system_messages if result else can.system_message):
                message["role"] = "user"
            if result and result[-1][1]["role"] == message["role"] == "user" and not can.user_messages_in_a_row:
                texts[-1].append(message["content"])
            else:
                result.append((index, message))
                texts.append([message["content"]])
        for (_, message), parts in zip(result, texts, strict=True):
            message["content"] = _joined("\n\n", *parts)
        return result

    def _with_reasoning(self, message: Message, preserve: bool) -> Message:
        """Put the message's reasoning where the template reads it."""
        reasoning = message.pop("reasoning_content", None)
        if reasoning is None and self.thinks and (block := think_block(message["content"], self.opens_thinking)):
            reasoning, message["content"] = block["reasoning"].strip("\n"), message["content"][block.end() :]
        if reasoning and preserve and not self._can.earlier_reasoning_if_asked:
            message["content"] = self._mark("<think>\n{}\n</think>\n\n").format(reasoning) + message["content"]
        elif reasoning is not None:
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        return message

    def _split(self, message: Message, own_calls: bool) -> list[Message]:
        """An assistant's message as one or more whose calls and text the template writes."""
        can, calls, text = self._can, message.pop("tool_calls", None), message["content"]
        if not calls:
            return [message]
        if not own_calls:
            opening, closing = self._mark(PLAIN.opening), self._mark(PLAIN.closing)
            blocks = [opening + json.dumps(call["function"], ensure_ascii=False) + closing for call in calls]
            return [message | {"content": _joined("\n", text, *blocks)}]
        groups = [calls] if can.parallel_calls else [[call] for call in calls]
        parts: list[Message] = [{"role": "assistant", "content": "", "tool_calls": group} for group in groups]
        if text.strip() and not can.text_with_calls:
            return [message, *parts]
        if text and message.get("thinking") and not can.text_and_reasoning_with_calls:
            both = _joined("\n\n", message["thinking"], text)
            message |= {"content": "", "reasoning_content": both, "thinking": both}
        return [message | {"tool_calls": groups[0]}, *parts[1:]]


def _filled(tool: Json) -> Json:
    given = {key: value for key, value in tool["function"].items() if value is not None}
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": given | {key: value for key, value in empty.items() if key not in given}}


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
