"""Published chat templates and agents' trajectories from ../shared, with tokenizers that have their control tokens."""

import json

from tests import tiny

_QWEN = {"added": ["<tool_call>", "</tool_call>"]}
_QWEN3 = {"added": [*_QWEN["added"], "<tool_response>", "</tool_response>", "<think>", "</think>"]}
TOKENS = {
    "qwen2.5-instruct": _QWEN,
    "qwen3": _QWEN3,
    "qwen3-instruct-2507": _QWEN3,
    "qwen3-thinking-2507": _QWEN3,
    "qwen3-coder": _QWEN3,
    "mirothinker-v1.5-tools": _QWEN3,
    "minimax-m2.7": {
        "special": ["]~!b[", "]~b]", "[e~["],
        "added": ["<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"],
    },
    "gpt-oss": {"special": [f"<|{name}|>" for name in "start end message channel constrain call return".split()]},
    "llama-3.1-instruct": {
        "special": [
            f"<|{name}|>" for name in "begin_of_text start_header_id end_header_id eot_id eom_id python_tag".split()
        ],
        "bos": "<|begin_of_text|>",
    },
}
TEMPLATES = list(TOKENS)
TRAJECTORIES = [
    "miniswe-django-10973",
    "miniswe-scikit-learn-14141",
    "miniswe-sympy-20916",
    "sweagent-marshmallow-1867",
    "tau-airline-task17-trial3",
    "tau-airline-task2-trial1",
]


def trajectory(name):
    """Its messages and its tools."""
    data = json.loads(tiny.shared(f"data/trajectories/{name}.json"))
    return data["messages"], data.get("tools") or None


def write_tokenizer(folder, name, **options):
    """A tokenizer with this template. By default it fits the tiny model."""
    source = tiny.shared(f"data/templates/{name}.jinja")
    options = {"vocab": tiny.VOCAB - len(TOKENS[name].get("added", ()))} | options
    return tiny.write_tokenizer(folder, source, **TOKENS[name], **options)
