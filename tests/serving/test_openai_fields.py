"""Tools, constrained output, choices, penalties and text completions, over HTTP."""

import json
from collections import Counter

import jax
import jsonschema
import numpy as np
import openai
import pytest

import akvjax as akv
from tests import published, scripts, tiny
from tests.serving.servers import BODY, MESSAGES, computed, events

SCHEMA = {
    "type": "object",
    "properties": {"at": {"enum": ["sea", "sky"]}, "times": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["at", "times"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}, {"function": {"name": "wait"}}]
TWO_CALLS = f"海🦊 first.\n{scripts.call('look', at='</tool_call>')}\n{scripts.call('wait')}"


@pytest.fixture
def client(url, engine):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none")


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_parallel_calls_come_alike_streamed_or_not_and_are_reused_next_turn(client, engine, template):
    request = {"model": "any", "messages": MESSAGES, "tools": TOOLS}
    with scripts.saying(engine, template, [TWO_CALLS, TWO_CALLS, "Done."]):
        whole = client.chat.completions.create(**request)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in whole.choices[0].message.tool_calls
        ]
        usage = client.chat.completions.create(
            **request | {"messages": [*MESSAGES, whole.choices[0].message, *results]}
        ).usage
    for (choice,) in whole.choices, state.current_completion_snapshot.choices:
        assert (choice.message.content, choice.finish_reason) == ("海🦊 first.", "tool_calls")
        assert calls_of(choice.message) == [("look", {"at": "</tool_call>"}), ("wait", {})]
        assert len({call.id for call in choice.message.tool_calls}) == 2
    assert usage.prompt_tokens_details.cached_tokens == whole.usage.total_tokens


@pytest.mark.parametrize(
    ("fields", "names", "finish_reason"),
    [
        ({"parallel_tool_calls": False}, ["look"], "tool_calls"),
        ({"tool_choice": "none"}, [], "stop"),
        ({"max_tokens": 40}, [], "length"),
    ],
)
def test_calls_that_are_not_allowed_or_not_finished(post, engine, template, fields, names, finish_reason):
    with scripts.saying(engine, template, [TWO_CALLS]):
        (choice,) = post(**{"tools": TOOLS, "max_tokens": 300} | fields).json()["choices"]
    assert [call["function"]["name"] for call in choice["message"].get("tool_calls", ())] == names
    assert choice["finish_reason"] == finish_reason
    assert names or (
        TWO_CALLS.startswith(choice["message"]["content"]) and "<tool_call>" in choice["message"]["content"]
    )


def test_random_weights_make_valid_calls_and_json_when_they_must(client, compilations):
    request, named = (
        {"model": "any", "messages": MESSAGES, "n": 4, "seed": 0},
        {"type": "function", "function": {"name": "look"}},
    )
    only_wait = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    with compilations() as compiled:
        for tool_choice, names in ("required", {"look", "wait"}), (named, {"look"}), (only_wait, {"wait"}):
            answer = client.chat.completions.create(
                **request, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False
            )
            for choice in answer.choices:
                ((name, arguments),) = calls_of(choice.message)
                jsonschema.validate(arguments, SCHEMA if name == "look" else {"maxProperties": 0})
                assert name in names and (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        for choice in client.chat.completions.create(
            **request, response_format=shape, extra_body={"ignore_eos": True}
        ).choices:
            jsonschema.validate(json.loads(choice.message.content), SCHEMA)
            assert choice.finish_reason == "stop"
        answer = client.chat.completions.create(**request, response_format={"type": "json_object"}, max_tokens=9)
    assert all(choice.message.content.startswith("{") for choice in answer.choices) and not compiled


def test_a_tag_spelled_in_pieces_is_quoted_text(engine, tmp_path):
    template = akv.ChatTemplate(published.write_tokenizer(tmp_path, "qwen3"))
    quoted = scripts.call("wait").replace("<tool_call>", "<tool_\0call>")
    with scripts.saying(engine, template, [f"<think>\na </\0think> b\n</think>\n\n{quoted}"]):
        message = akv.Service(engine, template).chat({"messages": MESSAGES, "tools": TOOLS[1:]})["choices"][0][
            "message"
        ]
    assert message == {"role": "assistant", "reasoning_content": "a </think> b", "content": scripts.call("wait")}


def test_a_request_as_the_papers_agent_sends_it(send, engine, template):
    call = {"id": "call_0", "type": "function", "function": {"name": "wait", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": None, "reasoning_content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "name": "wait", "content": '{"message_id": 3}'},
    ]
    options = {"tool_choice": "auto", "reasoning_effort": "medium", "separate_reasoning": True, "temperature": 1.0}
    options |= {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 99}
    operations = {"drop_message": {"5": [3]}, "reposition": [5]}
    with scripts.saying(engine, template, [scripts.call("wait")]):
        response = send("chat/completions", messages=MESSAGES[:2] + turn * 2, tools=TOOLS[1:], **options, **operations)
    *chunks, last = events(response)
    made = [each["function"] for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert (made, chunks[-1]["choices"][0]["finish_reason"]) == ([call["function"]], "tool_calls")
    assert last["usage"]["prompt_tokens_details"].keys() == {"cached_tokens", "repos_tokens", "drop_skipped_tokens"}


def test_choices_differ_repeat_with_a_seed_and_share_one_prefill(post, engine, monkeypatch):
    drawn, steps, run = {"temperature": 1, "seed": 5, "ignore_eos": True}, [], engine._runner.forward
    monkeypatch.setattr(engine._runner, "forward", lambda step: steps.append(len(step.token_ids)) or run(step))
    whole = post(n=3, **drawn).json()
    assert sum(steps) == whole["usage"]["prompt_tokens"] + 2 + 3 * 11
    assert (whole["usage"]["completion_tokens"], computed(whole["usage"])) == (36, whole["usage"]["prompt_tokens"])
    texts, streamed = [choice["message"]["content"] for choice in whole["choices"]], ["", "", ""]
    chunks = events(post(n=3, stream=True, stream_options={"include_usage": True}, **drawn))
    for (choice,) in (chunk["choices"] for chunk in chunks[:-1]):
        streamed[choice["index"]] += choice["delta"].get("content", "")
    assert streamed == texts and len(set(texts)) == 3 and chunks[-1]["usage"]["completion_tokens"] == 36
    assert post(**drawn).json()["choices"][0]["message"]["content"] == texts[0]


def test_penalties_and_biases_follow_openais_formula_and_spare_the_batch(engine, model):
    history, bias = akv.History().append(tiny.fresh(0, 9)), {5: 4.0, 6: 3.5, 7: -100}
    greedy = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    samplings = (
        akv.Sampling(**greedy, frequency_penalty=0.4, presence_penalty=0.7, repetition_penalty=1.3, logit_bias=bias),
        akv.Sampling(**greedy),
    )
    steered, plain = engine.wait([engine.submit(history, sampling) for sampling in samplings])
    tiny.assert_continues(model, history, plain)
    rows = np.array(akv.replay(model, history.append(steered.token_ids))[1])[8:]
    for made, (token, row) in enumerate(zip(steered.tokens, rows, strict=False)):
        assert token.logprob == pytest.approx(float(jax.nn.log_softmax(row)[token.id]), abs=1e-4)
        for id, count in Counter(steered.token_ids[:made]).items():
            row[id] = (row[id] / 1.3 if row[id] > 0 else row[id] * 1.3) - 0.4 * count - 0.7
        row[list(bias)] += list(bias.values())
        assert row[token.id] > row.max() - 1e-4
    assert 1 < Counter(steered.token_ids)[5] < 20


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_text_completion_is_the_engines_with_operations_by_token(client, engine, template):
    ids, cache = (
        tiny.fresh(0, 30),
        [{"after": 19, "drop": [0, 1, [5, 9]], "reposition": True}, {"after": 99, "drop": [3]}],
    )
    history = akv.History().append(ids[:20]).drop([0, 1, 5, 6, 7, 8]).repos().append(ids[20:])
    expected = engine.generate(history, akv.Sampling(max_tokens=16, temperature=0))
    request = {"model": "any", "prompt": ids, "temperature": 0, "logprobs": 2, "extra_body": {"cache": cache}}
    whole, chunks = client.completions.create(**request), list(client.completions.create(**request, stream=True))
    pieces = [choice for chunk in chunks for choice in chunk.choices]
    assert whole.choices[0].text == "".join(piece.text for piece in pieces) == template.decode(expected.token_ids)
    assert whole.choices[0].logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert whole.choices[0].logprobs.text_offset == [at for p in pieces if p.logprobs for at in p.logprobs.text_offset]
    assert whole.cache["ops"] == [{"after": 19, "drop": [[0, 2], [5, 9]], "reposition": True}]
    assert (chunks[-1].cache, chunks[-1].usage.completion_tokens) == (whole.cache, 16)


def test_text_prompts_equal_their_ids_alone_or_in_a_list(send, template):
    prompts, options = ["<|im_start|>the fox", "lazy"], {"temperature": 0, "max_tokens": 5}
    alone = [send("completions", prompt=template.tokenizer.encode(prompt).ids, **options).json() for prompt in prompts]
    both = send("completions", prompt=prompts, n=2, **options).json()
    assert [choice["text"] for choice in both["choices"]] == [
        each["choices"][0]["text"] for each in alone for _ in "12"
    ]
    assert both["usage"]["prompt_tokens"] == sum(each["usage"]["prompt_tokens"] for each in alone)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": TOOLS[:1] * 2}, "tools[1].function.name"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "a", "description": "\ud800"}}]}, "tools[0]"),
        ({"tools": [{"function": {"name": "a", "parameters": "{}"}}]}, "tools[0].function.parameters"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": 3}, "strict": True}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "look"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "leap"}}}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}},
            "response_format.json_schema.type",
        ),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        ({"max_completion_tokens": 1024}, "max_completion_tokens"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"logit_bias": {"fox": 1}}, "logit_bias"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        ({"logit_bias": {"3": 101}}, "logit_bias"),
        ({"stop_token_ids": [300]}, "stop_token_ids"),
        ({"max_tokens": 1024}, "max_tokens"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"regex": "a+"}, "regex"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "chat_template_kwargs.enable_thinking"),
        ({"chat_template_kwargs": {"date": "today"}}, "chat_template_kwargs.date"),
        ({"messages": ["hello"]}, "messages[0].role"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"\\ud800": 1}'}}]}
                ]
            },
            "messages[0]",
        ),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": [300]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": "a", "echo": True}, "echo"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "drop_message": {"1": [0]}}, "drop_message"),
        ({"prompt": ["a", "b"], "cache": []}, "cache"),
        ({"prompt": [5] * 9, "cache": [{"after": 3, "drop": [[2, 5]]}]}, "cache[0].drop"),
        ({"prompt": [5] * 9, "cache": [{"after": 9, "reposition": True}]}, "cache[0].after"),
    ],
)
def test_a_refusal_is_a_400_that_names_the_field(send, fields, param):
    response = send("completions", **fields) if "prompt" in fields else send("chat/completions", **BODY | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
