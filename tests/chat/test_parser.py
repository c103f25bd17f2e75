import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from akvjax.chat.families import FAMILIES
from akvjax.chat.parser import Parser, Thinking, message_of

BY_NAME = {family.name: family for family in FAMILIES}
PROPERTIES = {
    "text": {"type": "string"},
    "n": {"type": "integer"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "kind": {"$ref": "#/$defs/Kind"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Kind": {"enum": ["1", "2"]}}}
TOOLS = [{"function": {"name": "f", "parameters": SCHEMA}}, {"function": {"name": "g"}}]
F, G = ("f", {"text": "a", "n": 1}), ("g", {})
# A call to f and one to g, as each family's models write them.
CALLS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"text": "a", "n": 1}}\n</tool_call>\n'
    '<tool_call>{"arguments":{},"name":"g"}</tool_call>',
    "qwen3-coder": "<tool_call>\n<function=f>\n<parameter=text>\na\n</parameter>\n<parameter=n>\n1\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call><function=g></function></tool_call>",
    "minimax-m2": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="text">a</parameter>\n'
    '<parameter name="n">1</parameter>\n</invoke>\n<invoke name="g">\n</invoke>\n</minimax:tool_call>',
    "mirothinker": "<use_mcp_tool>\n<server_name>web</server_name>\n<tool_name>f</tool_name>\n<arguments>\n"
    '{\n  "text": "a",\n  "n": 1\n}\n</arguments>\n</use_mcp_tool>\n\n<use_mcp_tool>\n<server_name>default'
    "</server_name>\n<tool_name>g</tool_name>\n<arguments>{}</arguments>\n</use_mcp_tool>",
    "harmony": '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text":"a","n":1}'
    "<|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}",
    "llama3": '<|python_tag|>{"type": "function", "name": "f", "parameters": {"text": "a", "n": 1}}; {"name": "g"}',
}


def read(family, pieces, thinking=Thinking.MAYBE, tools=TOOLS, parallel=True):
    """The reasoning, the content and the calls."""
    parser = Parser(BY_NAME[family], thinking, tools, parallel)
    message = message_of([*(delta for piece in pieces for delta in parser.push(piece)), *parser.finish()])
    calls = [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message.get("tool_calls", ())
    ]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize("family", BY_NAME)
def test_calls_are_read_whole_or_by_the_character(family):
    assert read(family, [CALLS[family]]) == read(family, CALLS[family]) == (None, None, [F, G])
    assert read(family, CALLS[family], parallel=False) == (None, None, [F])


@pytest.mark.parametrize("family", sorted(BY_NAME.keys() - {"harmony", "llama3"}))
def test_reasoning_and_text_on_both_sides_of_calls_are_kept(family):
    text = f"so {CALLS[family]}\n</think>\n\n  Before.\n{CALLS[family]}\nAfter. <think>"
    expected = f"so {CALLS[family]}", "  Before.\nAfter. <think>", [F, G]
    assert read(family, f"\n<think>\n{text}") == read(family, text, Thinking.BEGUN) == expected


def test_harmonys_channels():
    text = (
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary<|message|>I will.<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>And.<|end|><|start|>assistant"
    )
    assert read("harmony", text + CALLS["harmony"]) == ("So.\nAnd.", "I will.", [F, G])
    assert read("harmony", text + "<|channel|>final<|message|>Yes.", tools=[]) == ("So.\nAnd.", "I will.\nYes.", [])


@pytest.mark.parametrize("family", BY_NAME)
def test_a_call_cut_short_comes_back_as_text(family):
    text = CALLS[family].removeprefix("<|python_tag|>")
    for stop in range(1, text.index("1") + 2):
        assert read(family, text[:stop]) == (None, text[:stop], [])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"n": }}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"n": NaN}}',
        '{"name": "f", "arguments": {"text": "\\ud800"}}',
        '{"name": "f", "n": 1}',
        '{"arguments": {}}',
        "[]",
        "[" * 5000,
    ],
    ids=lambda body: body[:40],
)
def test_a_malformed_call_comes_back_as_text_and_spares_the_next(body):
    bad = f"Well: <tool_call>\n{body}\n</tool_call>"
    assert read("hermes", f"{bad}\n{CALLS['hermes']}") == (None, bad, [F, G])


@pytest.mark.parametrize("text", ['{"name": "Ada"}', 'See {"name": "g"}', " a  \n\n b \n", "\n", "a </think> b"])
def test_ordinary_text_is_untouched(text):
    assert read("llama3", text) == read("hermes", text) == (None, text, [])


@pytest.mark.parametrize("family", ["qwen3-coder", "minimax-m2"])
def test_a_value_with_no_closing_tag_never_swallows_the_next_argument_or_call(family):
    first, second, rest = CALLS[family].split("</parameter>")
    again = first.removeprefix(BY_NAME[family].opening) if family == "minimax-m2" else "\n" + first
    closing = BY_NAME[family].tail + BY_NAME[family].closing * (family == "qwen3-coder")
    for text in f"{first}{second}</parameter>{rest}", f"{first}\n{closing}{again}</parameter>{rest}":
        _, content, calls = read(family, text)
        assert content.startswith(first) and all("<" not in arguments.get("text", "") for _, arguments in calls)


def test_without_tools_a_call_is_text():
    assert read("hermes", CALLS["hermes"], Thinking.NO, tools=[]) == (None, CALLS["hermes"], [])


def test_a_call_with_no_parameters_streams_an_empty_object():
    deltas = Parser(BY_NAME["qwen3-coder"], Thinking.NO, TOOLS).push(
        "<tool_call>\n<function=g>\n</function>\n</tool_call>"
    )
    assert [delta["tool_calls"][0]["function"] for delta in deltas] == [{"name": "g", "arguments": "{}"}]


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("text", " 12\n", " 12\n"),
        ("text", "x</parameter>\n</tool_call></invoke>y", "x</parameter>\n</tool_call></invoke>y"),
        ("text", "", ""),
        ("n", " 12 ", 12),
        ("n", "many", "many"),
        ("n", "[1]", "[1]"),
        ("unlisted", "1,000", "1,000"),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("kind", "2", "2"),
        ("unlisted", "[True, 'a']", [True, "a"]),
    ],
)
def test_raw_arguments_take_their_schemas_type(key, raw, value):
    coder = f"<tool_call>\n<function=f>\n<parameter={key}>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    minimax = (
        f'<minimax:tool_call><invoke name="f"><parameter name="{key}">{raw}</parameter></invoke></minimax:tool_call>'
    )
    assert read("qwen3-coder", coder) == read("minimax-m2", minimax) == (None, None, [("f", {key: value})])


@pytest.mark.parametrize("family", BY_NAME)
@given(data=st.data(), thinking=st.sampled_from(Thinking))
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
def test_every_chunking_equals_the_unstreamed_parse(family, data, thinking):
    described, calls = BY_NAME[family], CALLS[family]
    cut = st.builds(lambda start, stop: calls[start:stop], *[st.integers(0, len(calls))] * 2)
    words = st.sampled_from([calls, *described.think, *described.skipped, described.closing, "\n", " ", "a", "<", "}"])
    text = "".join(data.draw(st.lists(words | cut, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert read(family, pieces, thinking) == read(family, text, thinking) == read(family, [text], thinking)
