"""Changes to the source of chat templates, and the variables that those read."""

import re

from akvjax.chat.messages import Json, Message

PRESERVE = "preserve_thinking_history"
"""The variable that keeps the reasoning of earlier turns. No template knows it, so it is written into their tests."""

_ANALYSIS = '{{- "<|start|>assistant<|channel|>analysis<|message|>" + message.thinking + "<|end|>" }}'
_ANSWER = '{{- "<|start|>assistant<|channel|>final<|message|>" + message.content + "<|end|>" }}'
_LAST_ANSWER_IF_LATER = "([messages[-last_answer]] if 0 < last_answer <= loop.revindex0 else [])"

_REWRITES = {
    # Qwen3 and MiniMax write reasoning only after the last user message, and gpt-oss only after the last answer.
    r"loop\.index0\s*>\s*ns\.last_\w+_index|not future_final_message\.found": rf"({PRESERVE} or \g<0>)",
    re.escape(_ANSWER): rf"{{%- if {PRESERVE} and message.thinking %}}{_ANALYSIS}{{%- endif %}}\g<0>",
    r"""if (['"])</think>\1 in content""": rf"\g<0> and not {PRESERVE}",
    # With thinking off, Qwen3's prompt ends in an empty think block, which its history then lacks.
    re.escape("(not loop.last and reasoning_content)"): rf"\g<0> or ({PRESERVE} and enable_thinking is false)",
    # gpt-oss would give every result the name of the last of several calls.
    r'(?<=<\|start\|>functions\." \+ )last_tool_call\.name': r"(message.name or \g<0>)",
    # It and MiroThinker fail on a schema that has anything but a string in these places.
    r'(?<=default: " )\+(?= param_spec\.default }})|(?<=": " )\+(?= \(prop_value\.type)': "~",
    r'(?<=": " \+ )prop_value\.description': r'(\g<0> or "")',
    # gpt-oss searches all later messages for an answer at each call, which takes quadratic time.
    r"(?<=future_message in )loop_messages\[loop\.index:\]": _LAST_ANSWER_IF_LATER,
}


def rewritten(source: str) -> str:
    for pattern, replacement in _REWRITES.items():
        source = re.sub(pattern, replacement, source)
    return source


def variables_for(messages: list[Message]) -> Json:
    """`last_answer` counts from the end, from 1, to the last assistant message with no calls. It is 0 without one."""
    answers = (n for n, m in enumerate(reversed(messages), 1) if m["role"] == "assistant" and "tool_calls" not in m)
    return {"last_answer": next(answers, 0)}
