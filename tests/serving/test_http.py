import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import openai
import pytest
from typer.testing import CliRunner

import akvjax as akv
from akvjax import cli
from tests.serving import servers
from tests.serving.servers import BODY, MESSAGES, events

OPS = [{"after": 2, "drop": [1], "reposition": False}, {"after": 3, "drop": [0, 2], "reposition": True}]


def logprobs(choice):
    return [entry["logprob"] for entry in (choice["logprobs"] or {"content": []})["content"]]


def test_an_openai_client_gets_the_engines_answer_with_counts_and_echo(url, engine, template):
    client, history = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), template.history(MESSAGES, OPS)
    cold, warm = (client.chat.completions.create(**BODY, top_logprobs=2, extra_body={"cache": OPS}) for _ in range(2))
    expected = engine.generate(history, akv.Sampling(max_tokens=12, temperature=0))
    assert cold.choices[0].message.content == template.decode(expected.token_ids)
    entries = cold.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert [entry.top_logprobs[0].logprob for entry in entries] == [entry.logprob for entry in entries]
    active = history.active_tokens
    assert cold.cache == {"ops": OPS, "active_tokens": active, "next_position": active}
    assert (cold.usage.prompt_tokens, cold.usage.completion_tokens) == (len(history), 12)
    counts = [each.usage.prompt_tokens_details.to_dict() for each in (cold, warm)]
    assert counts[0] == {"cached_tokens": 0, "repos_tokens": 0, "drop_skipped_tokens": 0}
    assert counts[1] == {"cached_tokens": active - 1, "repos_tokens": 0, "drop_skipped_tokens": len(history) - active}
    assert [model.id for model in client.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    "fields",
    [
        {"drop_message": {"2": [1], "3": [2, 0]}, "reposition": [3]},
        {"drop_message": {"3": ["2", 0.0, 1], "2": [1], "9": [3]}, "reposition": [3], "cache": None},
        {"cache": [{"after": 3, "reposition": True}, {"after": 3, "drop": [2, 0]}, {"after": 2, "drop": [1, 1]}]},
        {"cache": [*OPS, {"after": 4, "drop": [3]}, {"after": 0}], "routing_key": "x", "n": 1, "tools": None},
    ],
)
def test_every_spelling_gives_the_same_operations(post, fields):
    found, expected = post(**fields).json(), post(cache=OPS).json()
    assert found["cache"] == expected["cache"]
    assert logprobs(found["choices"][0]) == pytest.approx(logprobs(expected["choices"][0]), abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "has_usage"), [({}, False), ({"stream_options": {"include_usage": True}}, True), ({"cache": OPS}, True)]
)
def test_a_stream_joins_to_the_whole_answer(post, fields, has_usage):
    chunks, whole = events(post(stream=True, **fields)), post(**fields).json()
    choices, (expected,) = [choice for chunk in chunks for choice in chunk["choices"]], whole["choices"]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == expected["message"]["content"]
    assert [value for choice in choices for value in logprobs(choice)] == pytest.approx(logprobs(expected), abs=1e-4)
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["length"]
    assert chunks[-1]["cache"] == whole["cache"]
    assert ["usage" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [has_usage]


def test_a_stop_string_ends_the_answer_before_it(post):
    drawn = {"temperature": 1, "seed": 1, "max_tokens": 60, "ignore_eos": True}
    text = post(**drawn).json()["choices"][0]["message"]["content"]
    stop = next(text[at : at + 3] for at in range(8, 50) if "\ufffd" not in text[at : at + 3])
    whole, chunks = post(stop=stop, **drawn).json(), events(post(stop=["never said", stop], stream=True, **drawn))
    assert whole["choices"][0]["message"]["content"] == text.partition(stop)[0]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text.partition(stop)[0]
    assert whole["choices"][0]["finish_reason"] == "stop"
    assert whole["usage"]["completion_tokens"] < 60


def test_max_completion_tokens_is_honoured(post):
    answer = post(max_completion_tokens=3).json()
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (3, "length")


def test_concurrent_clients_each_get_their_own_answer(post):
    def ask(number):
        return logprobs(post(messages=[{"role": "user", "content": "fox " * number}]).json()["choices"][0])

    with ThreadPoolExecutor(12) as threads:
        together = list(threads.map(ask, range(12)))
    for number, found in enumerate(together):
        assert found == pytest.approx(ask(number), abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"cache": [{"after": 1, "drop": [2]}]}, "cache[0].drop drops message 2"),
        ({"cache": [{"after": 1, "drop": [-1]}]}, "cache[0].drop has -1"),
        ({"cache": [{"after": True}]}, "cache[0].after has True"),
        ({"cache": [{"after": 4, "reposition": True}]}, "there are 4 messages"),
        ({"cache": [{"after": 1, "repos": True}]}, "unknown key 'repos'"),
        ({"cache": [None]}, "cache[0].after"),
        ({"cache": {"after": 1}}, "cache is {"),
        ({"cache": [], "reposition": [1]}, "Both cache and reposition"),
        ({"drop_message": {"x": [1]}}, "drop_message has 'x'"),
        ({"drop_message": {"2": [False]}}, "has False"),
        ({"reposition": [2, 2]}, "reposition has 2 after 2"),
        ({"reposition": [4]}, "reposition repositions after message 4"),
        ({"drop_messages": {"2": [1]}}, "no field 'drop_messages'"),
        ({"repos": [1]}, "no field 'repos'"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"max_tokens": "many"}, "max_tokens is 'many'"),
        ({"max_tokens": 1024}, "limit is 1024"),
        ({"max_tokens": 10**4300 - 1}, "max_tokens is 999"),
        ({"stop": [3]}, "stop.0 is 3"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"stop_token_ids": [-5]}, "id -5"),
        ({"max_completion_tokens": 0}, "max_completion_tokens is 0"),
        ({"extra_body": {"cache": OPS}}, "extra_body"),
        ({"guided_choice": ["a"]}, "guided_choice"),
        ({"messages": [{"role": "user", "contents": "hi"}]}, "no content, only role, contents"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "robot"}]}, "'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content has half"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
            "not JSON",
        ),
        ({"messages": [{"role": "user", "content": "~" * 1100}], "stream": True}, "limit is 1024"),
    ],
)
def test_bad_input_gets_a_400_that_names_it_and_the_server_goes_on(post, fields, named):
    response = post(**fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert post().status_code == 200


def test_a_body_that_is_not_json_gets_a_400(url):
    for content, kind in (("{", "application/json"), (json.dumps(BODY), "text/plain")):
        response = httpx.post(f"{url}/v1/chat/completions", content=content, headers={"content-type": kind})
        assert response.status_code == 400
        assert "JSON" in response.json()["error"]["message"]


def test_the_command_names_a_port_in_use_and_a_missing_model(url, folder):
    port = str(httpx.URL(url).port)
    for arguments, message in (
        ([str(folder), "--port", port], f"port {port}"),
        (["/no/model", "--port", "0"], "/no/model"),
    ):
        result = CliRunner().invoke(cli.app, ["serve", *arguments])
        assert result.exit_code == 1
        assert message in result.stderr


@pytest.mark.slow
def test_the_command_serves_dummy_weights_and_stops_on_ctrl_c(folder):
    with servers.in_process(folder, "--load-format", "dummy", "--max-total-tokens", 512) as (url, process):
        assert httpx.post(f"{url}/v1/chat/completions", json=BODY | {"cache": OPS}).json()["cache"]["ops"] == OPS
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0


@pytest.mark.slow
def test_a_connection_outlasts_the_five_seconds_for_which_clients_reuse_it(url):
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        for pause in 0, 5.5:
            time.sleep(pause)
            connection.request("GET", "/health")
            assert b"ok" in connection.getresponse().read()
