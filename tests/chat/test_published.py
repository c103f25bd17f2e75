"""Published templates on real trajectories, against transformers' own rendering."""

import json
from datetime import datetime
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from akvjax import ChatTemplate
from akvjax.chat import dialect
from akvjax.chat.operations import read_operations
from akvjax.chat.rules import read_rule
from tests import published

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("look", "count")]
THINKERS = ["qwen3", "qwen3-thinking-2507", "minimax-m2.7", "gpt-oss", "mirothinker-v1.5-tools"]


def calling(*names, **fields):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": '{"at": 1}'}} for name in names]
    return {"role": "assistant", "tool_calls": calls, **fields}


TALK = [
    {"role": "user", "content": "task"},
    calling("look", reasoning_content="first thought"),
    {"role": "tool", "content": 'a "quoted"\nresult'},
    {"role": "assistant", "content": "an answer", "reasoning_content": "second thought"},
    {"role": "user", "content": "more"},
]


@pytest.fixture(scope="module", params=published.TEMPLATES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    texts = [json.dumps(published.trajectory(published.TRAJECTORIES[0])).replace("\\n", "\n")]
    return published.write_tokenizer(tmp_path_factory.mktemp("published"), name, texts=texts, vocab=2000)


@pytest.fixture(scope="module")
def template(folder):
    return ChatTemplate(folder)


def text(template, ids):
    return template.tokenizer.decode(list(ids), False)


def normalised(name, messages):
    """What each template needs if it is to leave nothing out, written from reading them."""
    for message in messages:
        message = {key: value for key, value in message.items() if value is not None} | {
            "content": message["content"] or ""
        }
        calls = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in message.pop("tool_calls", [])
        ]
        if not calls or name not in ("gpt-oss", "llama-3.1-instruct"):
            yield message | ({"tool_calls": calls} if calls else {})
            continue
        parts = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        if name == "gpt-oss":
            parts[0]["thinking"] = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
        elif message["content"].strip():
            yield message
        yield from parts


@pytest.mark.parametrize("trajectory", published.TRAJECTORIES)
def test_the_ids_are_the_templates_own_and_the_spans_tile_them(name, folder, template, trajectory):
    messages, tools = published.trajectory(trajectory)
    own = AutoTokenizer.from_pretrained(folder).apply_chat_template
    expected = own(list(normalised(name, messages)), tools, add_generation_prompt=True, return_dict=False)
    prompt = template.prompt(messages, tools=tools, date=datetime.now().isoformat())
    assert prompt.ids.tolist() == expected
    closed = own(list(normalised(name, messages)), tools, return_dict=False)
    assert (prompt.spans[0].start, prompt.spans[-1].stop) == (0, len(closed))
    assert all(first.stop == second.start < second.stop for first, second in pairwise(prompt.spans))
    for message, span, omitted in zip(messages, prompt.spans, prompt.omitted(), strict=True):
        owned, content = text(template, prompt.ids[span]), (message["content"] or "").strip()
        # The first or last character may share a token with the next message's.
        assert any(form[1:-1] in owned for form in (content, json.dumps(content, ensure_ascii=False)[1:-1])) != (
            "content" in omitted
        )
        assert all(call["function"]["name"] in owned for call in message.get("tool_calls", ()))
        assert (message.get("reasoning_content", "").strip() in owned) != ("reasoning_content" in omitted)


def test_each_message_ends_where_rendering_up_to_it_ends(template):
    messages = [{"role": "system", "content": "rules"}, *TALK]
    whole = template.prompt(messages, tools=TOOLS, preserve_thinking_history=True)
    for count in 2, 4, 6:
        part = template.prompt(messages[:count], tools=TOOLS, preserve_thinking_history=True)
        assert part.spans == whole.spans[:count]
        assert part.ids[: part.spans[-1].stop].tolist() == whole.ids[: part.spans[-1].stop].tolist()


def test_a_new_user_message_strips_reasoning_and_the_same_message_is_still_dropped(name, template):
    for count in 3, 5:
        history = template.history(TALK[:count], [{"after": 2, "drop": [2]}])
        dropped = text(template, history.tokens[history.dropped[0]])
        assert "quoted" in dropped and "look" not in dropped.replace("functions.look", "") and "answer" not in dropped
    assert ("first thought" in text(template, history.tokens)) == (name == "mirothinker-v1.5-tools")
    kept = text(template, template.history(TALK, preserve_thinking_history=True).tokens)
    assert ("first thought" in kept, "second thought" in kept) == (name in THINKERS,) * 2


def test_nothing_that_a_client_sent_vanishes(template):
    messages = [
        {"role": "developer", "content": "sent0"},
        {"role": "system", "content": "sent1"},
        {"role": "user", "content": [{"type": "text", "text": "sent"}, {"type": "text", "text": "2"}]},
        {"role": "assistant", "refusal": "sent3"},
        {"role": "tool", "content": "sent4"},
        {"role": "developer", "content": "sent5"},
        calling("look", "count", content="sent6", reasoning_content="hm"),
        {"role": "tool", "tool_call_id": "count", "content": "sent7"},
        {"role": "tool", "tool_call_id": "look", "content": "sent8"},
    ]
    prompt = template.prompt(messages, tools=TOOLS)
    owned = [text(template, prompt.ids[span]) for span in prompt.spans]
    assert [f"sent{index}" in each for index, each in enumerate(owned)] == [True] * len(messages)
    assert "look" in owned[6] and "count" in owned[6]
    assert "look" not in owned[7] and "count" not in owned[8]


def test_schemas_with_more_than_strings_and_results_sent_as_a_user_read_as_in_transformers(name, folder, template):
    fields = {"a": {"enum": [1, 2], "default": 1}, "b": {"type": ["string", "null"]}, "c": {"description": None}}
    template.prompt(TALK, tools=[{"type": "function", "function": {"name": "f", "parameters": {"properties": fields}}}])
    messages = [TALK[0], TALK[3], {"role": "user", "content": "<tool_response>\nout\n</tool_response>"}]
    own = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert text(template, template.prompt(messages, date=datetime.now().isoformat()).ids) == own


def test_reasoning_left_out_of_a_think_block_is_reported(name, template):
    omitted = template.prompt([TALK[0], {"role": "assistant", "content": "<think>a</think>b"}, TALK[0]]).omitted()
    assert omitted[1] == ["reasoning_content"] * (name in THINKERS[:-1])


def test_dropping_a_first_user_message_keeps_the_tools(template):
    history = template.history(TALK[:1], [{"after": 0, "drop": [0]}], tools=TOOLS)
    assert "count" in text(template, history.tokens[: history.dropped[0].start])
    assert "task" in text(template, history.tokens[history.dropped[0]])


def test_no_text_from_a_client_becomes_a_control_token(name, template):
    def ids(word):
        call = {"function": {"name": word, "arguments": {word: [word], word[:-1]: {word: word}}}}
        tool = {
            "name": "f",
            "description": word,
            "parameters": {"properties": {word: {"type": "string", word[2:-1]: 1}}},
        }
        messages = [{"role": role, "content": f"x{word}"} for role in ("system", "user", "assistant", "tool")]
        messages[2] |= {"tool_calls": [call], "reasoning_content": word}
        return template.history(messages, tools=[{"function": tool}], model_identity=word).tokens.tolist()

    controls = template._encoder._controls
    harmless = [id for id in ids("word") if template.tokenizer.id_to_token(id) in controls]
    for word in controls:
        assert [id for id in ids(word) if template.tokenizer.id_to_token(id) in controls] == harmless
        assert f"x{word}" in text(template, ids(word))


def test_the_date_stays_as_it_was_at_loading(name, template, monkeypatch):
    before = template.history(TALK, tools=TOOLS)
    monkeypatch.setattr(dialect, "datetime", type("Later", (datetime,), {"now": lambda: datetime(2099, 1, 1)}))
    assert template.history(TALK, tools=TOOLS) == before
    dated = text(template, template.history(TALK, tools=TOOLS, date="2031-02-03").tokens)
    assert ("2031-02-03" in dated) == (name in ("gpt-oss", "mirothinker-v1.5-tools"))


def test_a_text_drop_finds_text_that_the_template_has_escaped_or_trimmed(template):
    messages = [{"role": "user", "content": "  user user user  "}, *TALK[1:]]
    entries = [{"role": message["role"]} for message in messages]
    entries[0] |= {"content": " user", "occurrence": 2}
    entries[2] |= {"content": '"quoted"\nres'}
    prompt = template.prompt(messages)
    rule = read_rule({"type": "text_drop", "drop_messages": entries}, prompt.messages)
    first, second = prompt.history(read_operations({}, 5, rule.operations(prompt))).dropped
    assert text(template, prompt.ids[first]) == " user"
    assert text(template, prompt.ids[first.stop :]).startswith(" user")
    assert "quoted" in text(template, prompt.ids[second]) and "result" not in text(template, prompt.ids[second])


def test_the_parser_reads_back_what_the_template_writes(name, template):
    arguments = {
        "code": "  if a:\n    b = '</tool_call>\"}'\n",
        "n": 3,
        "text": "3",
        "on": True,
        "all": ["海", None],
        "map": {},
    }
    kinds = {"code": "string", "n": "integer", "text": "string", "on": "boolean", "all": "array", "map": "object"}
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"properties": properties}}}]
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "run", "arguments": arguments}}]}
    reply |= {"reasoning_content": "Let me\n\nthink."} if name in THINKERS else {}
    asked, answered = (template.prompt(messages, tools=tools) for messages in (TALK[:1], [TALK[0], reply, TALK[2]]))
    written = text(template, answered.ids[: answered.spans[1].stop]).removeprefix(text(template, asked.ids))
    for end in "<|im_end|>\n", "<|eot_id|>", "<|call|>", "[e~[\n":
        written = written.removesuffix(end)
    read = asked.parser().parse(written)
    assert (read["content"], read.get("reasoning_content")) == (None, reply.get("reasoning_content"))
    assert [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in read["tool_calls"]] == [
        ("run", arguments)
    ]
