"""Random walks through each grammar must parse as what was asked for, by jsonschema's judgement."""

import json

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from akvjax import InputError
from akvjax.chat.forms import Form
from akvjax.chat.grammar import Grammars
from akvjax.chat.parser import Parser, Thinking
from tests import tiny
from tests.chat.test_parser import BY_NAME

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 5},
        "code": {"type": "string", "pattern": "^[a-c]/\\d$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/Unit"},
        "note": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"Unit": {"type": "string", "enum": ["c", "f"]}},
}
TOOLS = [{"function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}, {"function": {"name": "now"}}]
HARMONY = [f"<|{name}|>" for name in "start end message channel constrain python_tag".split()]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<minimax:tool_call>", "</minimax:tool_call>"]
END = 1


@pytest.fixture(scope="module", params=[(), TAGS], ids=["tags as text", "tags as tokens"])
def tokenizer(request, tmp_path_factory):
    folder = tiny.write_tokenizer(tmp_path_factory.mktemp("grammar"), added=request.param, special=HARMONY)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, 320, [END])


def walk(matcher, tokenizer, start, seed):
    """`start`, which the grammar must allow, and then random ASCII until it is complete."""
    random, ids = np.random.default_rng(seed), tokenizer.encode(start).ids
    odds = np.array([tokenizer.decode([id], False).isascii() + 1e-9 for id in range(320)])
    odds[END] = 5
    for id in ids:
        assert matcher.allowed[id], tokenizer.decode([id], False)
        if matcher.accept(id):
            return start
    while (id := random.choice(320, p=odds * matcher.allowed / (odds * matcher.allowed).sum())) != END:
        ids.append(id)
        if matcher.accept(id):
            break
    return tokenizer.decode(ids, False)


def thought(family, thinking):
    opening, closing, gap = family.think
    return {Thinking.NO: "", Thinking.BEGUN: f"hm{closing}{gap}", Thinking.MAYBE: f"{opening}hm{closing}{gap}"}[
        thinking
    ]


def assert_valid_calls(message):
    assert message["tool_calls"]
    for call in message["tool_calls"]:
        schema = {"weather": PARAMETERS, "now": {"maxProperties": 0}}[call["function"]["name"]]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


@pytest.mark.parametrize("thinking", Thinking)
@pytest.mark.parametrize("family", BY_NAME.values(), ids=BY_NAME)
def test_a_required_call_and_a_schema_always_hold(grammars, tokenizer, family, thinking):
    for seed in range(6):
        calls, content = Form(TOOLS, must_call=True, parallel=seed % 2), Form([], schema=PARAMETERS)
        texts = [
            walk(grammars.matcher(form, family, thinking), tokenizer, thought(family, thinking), seed)
            for form in (calls, content)
        ]
        called, answered = (
            Parser(family, thinking, tools).parse(text) for tools, text in zip((TOOLS, []), texts, strict=True)
        )
        assert_valid_calls(called)
        assert called["content"] is None and (seed % 2 or len(called["tool_calls"]) == 1)
        jsonschema.validate(json.loads(answered["content"]), PARAMETERS)
        assert (
            called.get("reasoning_content")
            == answered.get("reasoning_content")
            == (None if thinking is Thinking.NO else "hm")
        )


@pytest.mark.parametrize("family", BY_NAME.values(), ids=BY_NAME)
def test_strict_tools_leave_the_model_free_to_answer_or_to_call(grammars, tokenizer, family):
    before = thought(family, Thinking.MAYBE)
    free = grammars.matcher(Form(TOOLS), family, Thinking.MAYBE)
    assert "Sure <b>" in walk(free.copy(), tokenizer, before + family.answer + "Sure <b>", 0)
    for seed in range(4):
        words = "Let me see.\n" * (family.after_text and not family.answer and seed % 2)
        start = (before if family.after_text else "") + words + (family.opening or '{"name"')
        assert_valid_calls(Parser(family, Thinking.MAYBE, TOOLS).parse(walk(free.copy(), tokenizer, start, seed)))


@pytest.mark.parametrize("family", ["qwen3-coder", "minimax-m2"])
def test_a_raw_string_may_hold_tags_and_line_breaks(grammars, tokenizer, family):
    family, value = BY_NAME[family], "  <a>\n</b>\n"
    tools = [{"function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}]
    start = (
        family.opening + family.head.replace("NAME", "f") + family.parameter.replace("KEY", "s").replace("VALUE", value)
    )
    text = walk(grammars.matcher(Form(tools, True, False), family, Thinking.NO), tokenizer, start, 0)
    assert json.loads(Parser(family, Thinking.NO, tools).parse(text)["tool_calls"][0]["function"]["arguments"]) == {
        "s": value
    }


@pytest.mark.parametrize(
    "schema", [{"type": "nonsense"}, {"$ref": "#/nowhere"}, {"type": "integer", "minimum": 2, "maximum": 1}]
)
def test_a_schema_that_cannot_be_enforced_is_named(grammars, schema):
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": schema}, "required": ["a"]}, "strict": True}}
    for form, param in (Form(TOOLS, schema=schema), "response_format"), (Form([tool], True), "tools"):
        with pytest.raises(InputError, match="cannot be enforced") as raised:
            grammars.matcher(form, BY_NAME["hermes"], Thinking.NO)
        assert raised.value.param == param


UNIT = {"$ref": "#/$defs/Unit"}
ARGUMENTS = {"type": "object", "properties": {"a": UNIT}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize("family", ["hermes", "qwen3-coder", "minimax-m2"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Arguments"},
        {"anyOf": [ARGUMENTS, ARGUMENTS | {"properties": {"b": {"type": "boolean"}}, "required": ["b"]}]},
        ARGUMENTS | {"properties": {"a": {"anyOf": [UNIT, {"type": "null"}]}, "b": {"allOf": [UNIT]}}},
        ARGUMENTS
        | {"properties": {"a": UNIT, "b": {"type": "array", "items": {"$ref": "#/properties/a"}, "maxItems": 2}}},
        {"additionalProperties": UNIT},
    ],
)
def test_references_and_unions_hold_as_schema_writers_emit_them(grammars, tokenizer, family, schema):
    schema, family, found = (
        schema | {"$defs": {"Unit": {"enum": ["1", "2"]}, "Arguments": ARGUMENTS}},
        BY_NAME[family],
        [],
    )
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    for seed in range(8):
        text = walk(grammars.matcher(Form(tools, True, False), family, Thinking.NO), tokenizer, "", seed)
        found.append(
            json.loads(Parser(family, Thinking.NO, tools).parse(text)["tool_calls"][0]["function"]["arguments"])
        )
        jsonschema.validate(found[-1], schema)
    assert any(found)


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("llama3", '<|python_tag|>{"name": "now", "parameters": {}}'),
        ("llama3", '{"answer": 1}'),
        (
            "harmony",
            "<|channel|>commentary<|message|>I will.<|end|><|start|>assistant<|channel|>commentary to=functions.now",
        ),
        ("hermes", '<tool_call>\n{"name": "mail", "arguments": {"to": "a@b"}}'),
    ],
)
def test_a_strict_tool_forbids_nothing_else_that_a_model_would_write(grammars, tokenizer, family, start):
    beyond = {
        "function": {"name": "mail", "parameters": {"properties": {"to": {"type": "string", "pattern": "^(?!x)"}}}}
    }
    matcher = grammars.matcher(Form([*TOOLS, beyond]), BY_NAME[family], Thinking.NO)
    assert walk(matcher, tokenizer, start, 0).startswith(start)
