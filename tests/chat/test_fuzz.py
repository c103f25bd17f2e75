"""Arbitrary requests, replies and schemas: each gives a sound result or an `InputError` that can be sent."""

import json
import re
from contextlib import contextmanager
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from akvjax import ChatTemplate, InputError
from akvjax.chat.forms import Form
from akvjax.chat.grammar import Grammars
from akvjax.chat.messages import read_messages, read_tools
from akvjax.chat.parser import Parser, Thinking, message_of
from akvjax.chat.reply import Reply, Vocabulary
from akvjax.serving.planning import plan_chat
from akvjax.serving.schema import ChatRequest
from tests import published, tiny
from tests.chat.test_parser import BY_NAME, CALLS, TOOLS

ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate.') }}"
    "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
IN_A_MACRO = "{% macro all() %}" + tiny.CHATML + "{% endmacro %}{{ all() }}"
TINY = {"chatml": tiny.CHATML, "alternating": ALTERNATING, "in a macro": IN_A_MACRO}
PUBLISHED = [
    word for tokens in published.TOKENS.values() for word in tokens.get("added", []) + tokens.get("special", [])
]
CONTROLS = sorted({"<|im_start|>", "<|im_end|>", *PUBLISHED})
ROLES = ["system", "developer", "user", "user", "assistant", "assistant", "tool", "tool"]


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def one(*values):
    return st.sampled_from(values)


def joined(words, most=4):
    return st.lists(words, max_size=most).map("".join)


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def mostly(usual, odd, odds=10):
    return st.integers(0, odds).flatmap(lambda number: odd if number == odds - 1 else usual)


def nested(depth):
    return "[" * depth + "]" * depth


WORDS = one(
    "", " ", "\n", "\n\n", "user", "the fox", "<", "<|", '"', "\\", "{{ x }}", "\0", "\x85", "海", "🦊", "e\u0301"
)
TEXT = joined(WORDS | one("<think>", "</think>") | one(*CONTROLS))
ODD = st.recursive(
    one(None, True, 0, 1, -1, 2.0, 0.5, 2**70, 1e308, "1", "\ud800", "\ud8010\ud802") | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(one("type", "a", "0", "text", "\ud800"), inner),
    max_leaves=4,
)
NAMES = one("f", "g", "drop_context", "semantic_drop")
INDEX = mostly(st.integers(0, 5), ODD, 30)
INDICES = mostly(st.lists(INDEX, max_size=3), ODD)

REFS = one("#", "#/$defs/a", "#/properties/a", "#/anyOf/0", "#/nowhere", "a", "", "#a")
NUMBERS = mostly(one(0, 1, 3, -1, 10**9, 2**70, 0.5, 1e308), ODD)
TYPES = one("object", "array", "string", "integer", "number", "boolean", "null")
KEYWORDS = {
    "type": TYPES | st.lists(TYPES, max_size=2),
    "$ref": REFS,
    "$id": REFS,
    "const": ODD,
    "default": ODD,
    "description": TEXT,
    "enum": st.lists(ODD, max_size=3),
    "required": st.lists(one("a", "b"), max_size=2),
    "pattern": joined(one(*"^$()[]/\\\n*|a.", "{9999}", "(?!", r"\d", r"\b")),
    "format": one("date", "email", "nonsense"),
    **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength", "minimum", "maximum", "multipleOf"], NUMBERS),
}


def schemas_of(inner):
    keywords = KEYWORDS | dict.fromkeys(["items", "additionalProperties", "not"], inner)
    keywords |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], st.lists(inner, max_size=3))
    keywords |= dict.fromkeys(
        ["properties", "patternProperties", "$defs"], st.dictionaries(one("a", "b") | TEXT, inner, max_size=2)
    )
    pairs = one(*keywords).flatmap(lambda name: st.tuples(st.just(name), mostly(keywords[name], ODD)))
    return st.lists(pairs, max_size=3).map(dict)


SCHEMA = schemas_of(schemas_of(st.booleans() | st.fixed_dictionaries({"$ref": REFS}) | some(type=TYPES)))
PARAMETERS = SCHEMA | SCHEMA.map(lambda schema: {"properties": {"a": schema}, "required": ["a"]})

ARGUMENTS = st.dictionaries(TEXT, TEXT | st.lists(TEXT, max_size=2), max_size=2) | some(message_ids=INDICES, paths=ODD)
CALL = st.builds(
    lambda name, arguments, rest: rest | {"function": {"name": name, "arguments": arguments}},
    NAMES | TEXT,
    mostly(ARGUMENTS | ARGUMENTS.map(json.dumps), ODD | ODD.map(json.dumps) | one(*map(nested, (60, 900, 9000)))),
    some(id=mostly(one("a", "b"), ODD)),
)
TOOL = st.builds(
    lambda name, rest: {"type": "function", "function": {"name": name} | rest},
    mostly(NAMES, ODD),
    some(description=mostly(TEXT, ODD), parameters=mostly(PARAMETERS, ODD)),
)
EXTRAS = st.dictionaries(
    one("name", "tool_call_id", "thinking", "reasoning", "refusal", "content", "role", "tool_calls", "items", "\ud800"),
    TEXT | ODD,
    max_size=2,
)
VARIABLES = st.dictionaries(
    one("enable_thinking", "preserve_thinking_history", "all reasoning", "date", "date_string", "model_identity")
    | one("builtin_tools", "tools_in_user_message", "custom_tools", "last_answer", "self", "messages", "loop", "ns"),
    st.booleans() | ODD,
    max_size=2,
)
TARGET = one("results", "assistant", "both")
PARTS = {
    "trigger": {"each_result": {}, "every_turns": {"turns": INDEX}, "tokens_above": {"tokens": INDEX}}
    | {"position_above": {"position": NUMBERS}, "model_asks": {}, "never": {}},
    "selector": {"keep_results": {"keep": INDEX}, "keep_turns": {"keep": INDEX, "target": TARGET}}
    | {"keep_tokens": {"tokens": NUMBERS, "target": TARGET}, "drop_context": {}, "semantic_drop": {}}
    | {"keep_reads": {"results": NUMBERS, "assistant": NUMBERS, "keep": INDEX, "repeats": st.booleans()}},
}
TRIGGER, SELECTOR = (
    st.one_of([st.fixed_dictionaries({"type": st.just(name)} | fields) for name, fields in kinds.items()])
    for kinds in PARTS.values()
)
POLICY = st.fixed_dictionaries(
    {"type": st.just("custom"), "trigger": TRIGGER, "selector": SELECTOR},
    optional={"reposition": TRIGGER, "roles": mostly(one(["user"], ["tool", "user"]), ODD)},
)


@st.composite
def conversations(draw):
    messages = []
    for index, role in enumerate(draw(st.lists(one(*ROLES), min_size=1, max_size=6))):
        content = draw(TEXT) + draw(mostly(st.just(f"WORD{index}"), st.just(""), 4)) + draw(TEXT)
        messages.append({"role": role, "content": content})
        if role == "assistant":
            messages[-1] |= draw(some(reasoning_content=TEXT, tool_calls=st.lists(CALL, max_size=3)))
    return messages


def cache_fields(messages):
    def text_entry(message):
        part = st.builds(lambda start, size: message["content"][start : start + size], *[st.integers(0, 12)] * 2)
        whole = some(content=part | st.lists(part, max_size=2))
        odd = some(content=part | ODD, occurrence=INDEX | INDICES)
        return mostly(whole, odd).map(lambda entry: entry | {"role": message["role"]})

    index = mostly(st.integers(0, len(messages) - 1), ODD, 30)
    entry = st.fixed_dictionaries(
        {"after": mostly(st.just(len(messages) - 1), index, 2)},
        optional={
            "drop": st.lists(index, max_size=3),
            "reposition": mostly(st.booleans(), ODD),
            "drop_tokens": st.lists(INDEX | INDICES, max_size=2),
        },
    )
    drops = st.dictionaries(one(str(len(messages) - 1), "0", "9", "x", "²"), st.lists(index, max_size=3), max_size=2)
    fuller = st.tuples(TEXT, conversations()).map(
        lambda more: [*more[1], *(message | {"content": more[0] + message["content"]} for message in messages)]
    )
    rules = st.one_of(
        st.just({"type": "thinking_drop"}),
        drops.map(lambda drops: {"type": "message_drop", "drop_messages": drops}),
        st.tuples(*map(text_entry, messages)).map(lambda each: {"type": "text_drop", "drop_messages": list(each)}),
        st.builds(dict, type=st.just("keep_text_drop"), full_messages=mostly(fuller, ODD), force=st.booleans()),
    )
    return st.one_of(
        st.builds(dict, cache=mostly(st.lists(entry, max_size=3), ODD)),
        st.builds(
            dict, cache_policy=mostly(POLICY | POLICY.map(json.dumps), ODD | one("rolling_drop:0:9", nested(900)))
        ),
        st.builds(dict, drop_rule=mostly(rules, ODD), reposition=mostly(st.none(), INDICES, 3)),
        st.builds(dict, drop_message=mostly(drops, ODD), reposition=mostly(st.none(), INDICES, 3)),
    )


@pytest.fixture(scope="module", params=[*TINY, *published.TEMPLATES])
def any_template(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("fuzz"), request.param
    return ChatTemplate(
        tiny.write_tokenizer(folder, TINY[name]) if name in TINY else published.write_tokenizer(folder, name)
    )


@contextmanager
def refusals():
    try:
        yield
    except InputError as error:
        assert len(f"{error} {error.param}".encode()) < 1000


def plan(template, **body):
    return plan_chat(ChatRequest.read(json.loads(json.dumps(body))), template, None, 100)


def assert_spans_tile(prompt):
    assert all(first.stop == second.start for first, second in pairwise(prompt.spans))
    assert all(0 <= span.start <= span.stop <= len(prompt.ids) for span in prompt.spans)


@given(data=st.data(), messages=conversations(), tools=st.lists(TOOL, max_size=2))
@examples(20)
def test_any_request_is_planned_or_refused(any_template, data, messages, tools):
    fields = data.draw(cache_fields(messages))
    messages[-1] |= data.draw(mostly(st.just({}), EXTRAS, 3))
    variables = data.draw(mostly(st.none(), VARIABLES, 3))
    with refusals():
        planned = plan(any_template, messages=messages, tools=tools, chat_template_kwargs=variables, **fields)
        assert planned.history.tokens.tolist() == planned.prompt.ids.tolist()
        json.dumps([planned.operations, planned.messages()], ensure_ascii=False, allow_nan=False).encode()
        assert_spans_tile(planned.prompt)


@given(messages=conversations(), tools=one(None, TOOLS), preserve=st.booleans())
@examples(20)
def test_a_word_is_in_its_own_messages_span_or_is_reported(any_template, messages, tools, preserve):
    with refusals():
        prompt = any_template.prompt(messages, tools=tools, preserve_thinking_history=preserve)
        assert_spans_tile(prompt)
        for index, (message, span, omitted) in enumerate(zip(messages, prompt.spans, prompt.omitted(), strict=True)):
            words = re.findall(r"WORD\d", any_template.tokenizer.decode(prompt.ids[span].tolist(), False))
            sent = re.findall(r"WORD\d", message["content"])
            assert words == sent or (omitted and not words), index


@given(messages=conversations(), tools=st.lists(TOOL, max_size=1))
@examples(10)
def test_no_control_token_comes_from_a_clients_text(any_template, messages, tools):
    # Templates give these two a meaning in a message: a think block, and a result sent by a user.
    words = [word for word in any_template._encoder._controls if "think" not in word and "tool_response" not in word]
    added = any_template.tokenizer.get_added_tokens_decoder()

    def controls(text):
        ids = plan(any_template, **json.loads(text)).history.tokens.tolist()
        return [added[id].content for id in ids if id in added and added[id].content in words]

    text = json.dumps({"messages": messages, "tools": tools})
    with refusals():
        assert controls(text) == controls(re.sub("|".join(map(re.escape, words)), lambda word: "_".join(word[0]), text))


FRAGMENTS = one(
    *'{}[]",:;\\< \n',
    *['{"name": "f", "arguments": ', '{"name": "g"}', '"parameters": ', '"\\ud800"', "NaN", "1e999", "海", "f", "n"],
    *["9" * 400 + "+1j", "9" * 5000, "{1, 2}", "{(1,): 2}", "b'a'", "'\\d'", "...", "-" * 3000 + "1", "\0"],
    *map(nested, (3, 70, 3000)),
)


def parse(family, pieces, *options):
    parser = Parser(family, *options)
    message = message_of([*(delta for piece in pieces for delta in parser.push(piece)), *parser.finish()])
    return message | {"tool_calls": [{"function": call["function"]} for call in message.get("tool_calls", ())]}


@pytest.mark.parametrize("name", BY_NAME)
@given(data=st.data(), thinking=one(*Thinking), schema=PARAMETERS, parallel=st.booleans())
@examples(40)
def test_any_reply_reads_alike_in_any_pieces_and_can_be_sent_back(name, data, thinking, schema, parallel):
    family, calls = BY_NAME[name], CALLS[name]
    markup = one(*family.think, *family.skipped, *family.openers, family.opening, family.tail, family.closing, calls)
    place = st.integers(0, len(calls))
    spliced = st.builds(lambda stop, text, start: calls[:stop] + text + calls[start:], place, FRAGMENTS, place)
    filled = joined(FRAGMENTS, 2).map(lambda value: calls.replace("1", value))
    text = data.draw(joined(markup | FRAGMENTS | spliced | filled, 6))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    options = thinking, [{"function": {"name": "f", "parameters": schema}}, {"function": {"name": "g"}}], parallel
    message = parse(family, [text], *options)
    assert message == parse(family, text, *options)
    assert message == parse(family, [text[low:high] for low, high in pairwise([0, *cuts, len(text)])], *options)
    for call in read_messages([message])[0].get("tool_calls", ()):
        assert json.dumps(call["function"]["arguments"], allow_nan=False).startswith("{")


def spoken(tokenizer, ids, stops=()):
    reply, pieces = Reply(Vocabulary(tokenizer, (), {}), stops), []
    for id in ids:
        pieces += [] if reply.stopped else [reply.push(id)]
    return "".join(pieces) + reply.finish()


@given(data=st.data(), stops=st.lists(joined(one("t", "he", " ", "海")), max_size=1))
@examples(100)
def test_any_tokens_stream_as_they_decode(template, data, stops):
    tokenizer = template.tokenizer
    runs = st.builds(lambda id, count: [id] * count, st.integers(0, tiny.VOCAB + 9), one(1, 1, 14, 15, 16, 40))
    words = one(" the", "海", "🦊", "\ufffd" * 7).map(lambda word: tokenizer.encode(word).ids)
    ids = [id for run in data.draw(st.lists(runs | words, max_size=8)) for id in run]
    text = tokenizer.decode(ids, False)
    assert spoken(tokenizer, ids, stops) == (text.partition(stops[0])[0] if any(stops) else text)


@given(st.lists(st.binary(max_size=20) | one(*(word.encode() for word in "A海🦊")), max_size=5).map(b"".join))
@examples(50)
def test_bytes_that_are_no_text_spare_what_follows_where_a_tokenizer_falls_back_on_bytes(data):
    tokenizer = Tokenizer(models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)} | {"end": 256}))
    tokenizer.decoder = decoders.ByteFallback()
    text = spoken(tokenizer, [*data, 256])
    assert text.endswith("end") and ("\ufffd" in data.decode(errors="replace") or text == data.decode() + "end")


@pytest.fixture(scope="module")
def grammars(template):
    return Grammars(template.tokenizer, tiny.VOCAB, [1])


@given(
    schema=PARAMETERS,
    family=one(*BY_NAME.values()),
    strict=one(None, False, True),
    random=st.randoms(use_true_random=True),
)
@examples(150)
def test_any_schema_gives_a_matcher_or_a_refusal(grammars, schema, family, strict, random):
    tool = {"function": {"name": "f", "parameters": schema, "strict": strict}}
    with refusals():
        form = Form([], schema=schema) if strict is None else Form(read_tools([tool]), must_call=True)
        matcher = grammars.matcher(form, family, Thinking.NO)
        for _ in range(60):
            allowed = matcher.allowed.nonzero()[0].tolist()
            assert allowed
            if matcher.accept(allowed[random.randrange(len(allowed))]):
                break
