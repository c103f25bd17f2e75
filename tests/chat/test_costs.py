"""Long requests, replies and schemas. At these sizes, work that grew with the square would take minutes."""

import json
import socket
import time
from contextlib import contextmanager

import pytest

from akvjax import ChatTemplate, History, InputError
from akvjax.agent import CachePolicy, KeepReads
from akvjax.chat import embedded, renderer
from akvjax.chat.forms import Form
from akvjax.chat.grammar import Grammars
from akvjax.chat.messages import calls_answered, read_messages, valid_arguments
from akvjax.chat.operations import read_token_edits
from akvjax.chat.parser import MAX_MALFORMED, Parser, Thinking
from akvjax.chat.reply import Reply, Vocabulary
from akvjax.chat.rules import read_rule
from akvjax.chat.selections import Selection, locate
from akvjax.chat.sizes import MAX_KEYS
from tests import published, tiny
from tests.chat.test_fuzz import ALTERNATING
from tests.chat.test_parser import BY_NAME, CALLS, TOOLS, F, G, read

USER, RESULT = {"role": "user", "content": "task"}, {"role": "tool", "content": "result"}
ARGUMENT = '<tool_call>{"name": "f", "arguments": {"text": "'


@contextmanager
def quickly():
    """Each use takes well under a second. CPU time, unlike the clock, does not depend on what else is running."""
    start = time.process_time()
    yield
    assert time.process_time() - start < 15


def calling(arguments="{}", count=1):
    calls = [{"id": str(n), "function": {"name": "f", "arguments": arguments}} for n in range(count)]
    return {"role": "assistant", "tool_calls": calls}


def test_results_find_their_calls_in_any_order():
    results = [RESULT | {"tool_call_id": str(n)} for n in reversed(range(1, 50_000))] + [RESULT]
    with quickly():
        answered = calls_answered([calling(count=50_000), *results])
    assert [int(call["id"]) for call in answered.values()] == list(reversed(range(50_000)))


@pytest.mark.parametrize(
    ("inner", "problem"),
    [("[" * 64 + "]" * 64, "more than 64 deep"), (json.dumps([0] * embedded.MAX_VALUES), "more than 262144 values")],
    ids=["deep", "wide"],
)
def test_json_inside_a_string_has_limits(inner, problem):
    arguments = f'{{"a\\\\": {inner}}}'
    with pytest.raises(InputError, match=problem):
        read_messages([calling(arguments)])
    assert json.loads(valid_arguments(arguments)) == {"not_valid_json": arguments}
    reply = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    assert read("hermes", [reply]) == (None, reply, [])


def test_brackets_in_strings_and_side_by_side_are_not_nesting():
    value = {"code": '\\"[{' * 100, "rows": [[1]] * 100, "deepest": json.loads("[" * 63 + "]" * 63)}
    assert embedded.read_json(json.dumps(value)) == value


def test_a_prompt_and_its_variables_have_limits(template, monkeypatch):
    with pytest.raises(InputError, match="limit is 65536"):
        template.prompt([USER], identity="a" * 2**16)
    monkeypatch.setattr(renderer, "MAX_CHARACTERS", 1000)
    with pytest.raises(InputError, match="more than 1000 characters") as raised:
        template.prompt([USER] * 100)
    assert raised.value.code == "context_length_exceeded"


def test_calls_that_llama_would_take_for_the_first_user_message_do_not_vanish(tmp_path):
    template = ChatTemplate(published.write_tokenizer(tmp_path, "llama-3.1-instruct"))
    with pytest.raises(InputError, match=r"leave out messages\[0\].tool_calls"):
        template.prompt([calling(count=2), RESULT, RESULT], tools=TOOLS)
    prompt = template.prompt([calling() | {"content": "Hello"}], tools=TOOLS)
    assert template.decode(prompt.ids[prompt.spans[0]].tolist()).startswith("Hello")


def test_many_selections_of_one_long_text():
    text = " " + "a" * 10**7
    selections = [Selection(0, "content", at, at + 1) for at in range(1, 100_000, 2)]
    with quickly():
        located = locate(selections, [USER | {"content": text}], lambda messages: messages[0]["content"], text)
    assert located.spans == [[(selection.start, selection.stop)] for selection in selections]


def test_a_text_drop_that_would_search_for_long_is_refused():
    entry = {"role": "user", "content": "a" * 500_000, "occurrence": 500_000}
    with pytest.raises(InputError, match="search of more than"):
        read_rule({"type": "text_drop", "drop_messages": [entry]}, [USER | {"content": "a" * 10**6}])


def test_kept_text_that_nearly_matches_everywhere():
    kept = "a" * 500_000 + "b" + "a" * 500_000
    rule = {"type": "keep_text_drop", "full_messages": [USER | {"content": "xy" + kept + "a" * 10**6}]}
    with quickly():
        (_, before), (_, after), _ = read_rule(rule, [USER | {"content": kept}]).parts
    assert (before.stop, after.start) == (2, 2 + len(kept))


def test_entries_with_one_trigger_become_one_edit():
    entries = [{"after": 9, "drop": [n], "reposition": n == 2} for n in range(5)]
    assert read_token_edits(entries, 10) == [(10, [(n, n + 1) for n in range(5)], True)]


def test_operations_after_empty_messages_become_at_most_two_edits(tmp_path):
    prompt = ChatTemplate(tiny.write_tokenizer(tmp_path, ALTERNATING)).prompt([USER, *[USER | {"content": ""}] * 5])
    operations = [{"after": n, "drop": [], "drop_tokens": [[n, n + 1]], "reposition": n % 2} for n in range(1, 5)]
    start, rest = prompt.ids[: prompt.spans[0].stop], prompt.ids[prompt.spans[0].stop :]
    expected = History().append(start).drop([1]).repos().drop([2]).drop([3]).repos().drop([4]).append(rest)
    assert prompt.history(operations) == expected and len(prompt.edits(operations)) == 2


def test_keep_reads_looks_at_each_message_once():
    class Spans(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    messages = [USER, *[calling(), RESULT] * 500]
    spans = Spans(range(n, n + 1) for n in range(len(messages)))
    assert CachePolicy(selector=KeepReads(10**9, 10**9)).operations(messages, spans, 10**9) == []
    assert spans.reads <= 2 * len(messages)


@pytest.mark.parametrize(
    ("family", "pieces", "calls"),
    [
        ("hermes", [ARGUMENT, *["a" * 50] * 200_000, '"}}</tool_call>'], 1),
        ("hermes", [ARGUMENT, *["</tool_call>"] * 200_000, '"}}</tool_call>'], 1),
        ("hermes", [" " * 50] * 100_000, 0),
        ("qwen3-coder", ["<tool_call><function=f><parameter=a></parameter>a"] * 20_000, 0),
        ("harmony", [" to=functions.", *["<|end|>" + "a" * 100] * 50_000], 0),
    ],
    ids=["an argument", "closing tags in an argument", "white space", "calls that never end", "markup after one"],
)
def test_long_replies(family, pieces, calls):
    with quickly():
        assert len(read(family, pieces)[2]) == calls


def test_after_many_malformed_calls_the_rest_are_text():
    bad = "<tool_call>?</tool_call>"
    assert read("hermes", bad * (MAX_MALFORMED - 1) + CALLS["hermes"])[2] == [F, G]
    text = bad * MAX_MALFORMED + CALLS["hermes"]
    assert read("hermes", text) == read("hermes", [text]) == (None, text, [])


def test_bytes_that_never_make_a_character(template):
    reply, byte = Reply(Vocabulary(template.tokenizer, (), {})), template.tokenizer.encode("海").ids[1]
    with quickly():
        assert "".join(reply.push(byte) for _ in range(50_000)) + reply.finish() == "\ufffd" * 50_000


@pytest.fixture(scope="module")
def grammars(template):
    return Grammars(template.tokenizer, tiny.VOCAB, [1])


def chain(length):
    links = {str(n): {"additionalProperties": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"type": "object", "$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_the_longest_chain_of_references_does_not_overflow_the_stack(grammars, template):
    matcher = grammars.matcher(Form([], schema=chain(MAX_KEYS // 3 - 2)), BY_NAME["hermes"], Thinking.NO)
    assert [matcher.accept(id) for id in template.tokenizer.encode('{"a": {}}').ids][-1]


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        (chain(MAX_KEYS // 3), "keys, but the limit"),
        ({"required": list(map(str, range(MAX_KEYS)))}, "keys, but the limit"),
        ({"patternProperties": {f"^{n}$": {} for n in range(33)}}, "33 patternProperties"),
        ({"allOf": [{"pattern": f"^a|^{n}"} for n in range(513)]}, "513 patterns"),
        ({"properties": {"a": {"pattern": "a?" * 40_000}}}, "characters of patterns"),
        ({"allOf": [{"$ref": "#"}] * 2000, "required": ["a"] * 2000}, "too many combinations"),
        ({"properties": {str(n): {"type": "array", "items": {"$ref": "#"}} for n in range(500)}}, "the grammar has"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_past_the_limits_is_refused_or_if_not_strict_passed_over(grammars, schema, problem):
    family, function = BY_NAME["qwen3-coder"], {"name": "f", "parameters": schema}
    with quickly():
        with pytest.raises(InputError, match=problem):
            grammars.matcher(Form([{"function": function | {"strict": True}}], True), family, Thinking.NO)
        assert grammars.matcher(Form([{"function": function}], True), family, Thinking.NO).allowed.any()
        assert len(Parser(family, Thinking.NO, [{"function": function}]).parse(CALLS[family.name])["tool_calls"]) == 2


@pytest.mark.parametrize("family", ["hermes", "qwen3-coder"])
def test_a_remote_reference_is_refused_and_never_fetched(grammars, family):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        schema = {"properties": {"a": {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a"}}, "required": ["a"]}
        tool = {"function": {"name": "f", "parameters": schema, "strict": True}}
        with pytest.raises(InputError, match="cannot be enforced"):
            grammars.matcher(Form([tool], True), BY_NAME[family], Thinking.NO)
        with pytest.raises(BlockingIOError):
            server.accept()
