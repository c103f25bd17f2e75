"""Past a limit comes a quick, clear refusal. Up to it, a request is served, and others' streams go on meanwhile."""

import json
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import akvjax as akv
from akvjax.serving import limits
from tests import tiny
from tests.serving import servers
from tests.serving.servers import BODY, connect, raw_request

JSON = {"content-type": "application/json"}
USER = {"role": "user", "content": "a"}
WORDS = "the quick brown fox jumps over lazy dogs, "


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def tools(count, description=""):
    return [{"type": "function", "function": {"name": f"f{n}", "description": description}} for n in range(count)]


# For each limit: its value, and the fields of a request that has so many.
LIMITS = {
    "levels of nesting": (64, lambda count: {"metadata": nested(count - 1)}),
    "fields": (256, lambda count: {f"x{n}": 0 for n in range(count - len(BODY))}),
    "messages has": (16_384, lambda count: {"messages": [USER] * count}),
    "cache has": (16_384, lambda count: {"cache": [{"after": 1}] * count}),
    "drop_message has": (16_384, lambda count: {"drop_message": {n: [] for n in range(count)}}),
    "drop_rule.full_messages has": (
        16_384,
        lambda count: {"messages": [USER], "drop_rule": {"type": "keep_text_drop", "full_messages": [USER] * count}},
    ),
    "spans of tokens": (131_072, lambda count: {"cache": [{"after": 3, "drop_tokens": [5] * count}]}),
    "tools has": (1_024, lambda count: {"tools": tools(count)}),
    "allowed_tools.tools has": (
        1_024,
        lambda count: {
            "tools": tools(1),
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools(1) * count}},
        },
    ),
    "tool calls": (32_768, lambda count: {"messages": [USER, {"role": "assistant", "tool_calls": tools(1) * count}]}),
    "stop has": (64, lambda count: {"stop": ["x"] * count}),
    "stop_token_ids has": (32_768, lambda count: {"stop_token_ids": [1] * count}),
    "logit_bias has": (32_768, lambda count: {"logit_bias": {f"{n:09}": 0 for n in range(count)}}),
    "characters as JSON": (
        1_048_576,
        lambda count: {"response_format": {"type": "text", "json_schema": {"description": "a" * (count - 48)}}},
    ),
}


@pytest.mark.parametrize("words", LIMITS)
def test_a_request_at_a_limit_is_planned_and_one_past_it_is_refused(send, words):
    most, fields = LIMITS[words]
    assert send("cache/plan", **BODY | fields(most)).status_code == 200
    error = send("chat/completions", **BODY | fields(most + 1)).json()["error"]
    assert error["code"] == "limit_exceeded" and words in error["message"] and f"at most {most:,}" in error["message"]


def test_choices_are_limited_in_number_and_in_tokens(send):
    assert "128" in send("chat/completions", **BODY | {"n": 129}).json()["error"]["message"]
    assert "130 choices" in send("completions", prompt=["a", "b"], n=65).json()["error"]["message"]
    assert "times n" in send("completions", prompt=[5] * (2**17 + 1), n=128).json()["error"]["message"]


def test_a_text_that_can_never_fit_is_refused_without_being_tokenised_whole(send, template, monkeypatch):
    monkeypatch.setattr(template, "render", lambda *_: pytest.fail("It was rendered."))
    for route, fields in (
        ("chat/completions", {"messages": [USER | {"content": WORDS * 30_000}]}),
        ("completions", {"prompt": WORDS * 30_000}),
    ):
        error = send(route, **fields).json()["error"]
        assert error["code"] == "context_length_exceeded" and "By itself" in error["message"]


def test_a_large_body_is_refused_before_it_has_come_whether_or_not_it_states_its_length(engine, template):
    with servers.in_thread(engine, template, max_body_bytes=1000) as url:
        with connect(url, raw_request(BODY | {"x": "a" * 1000})[:200]) as client:
            assert client.recv(12) == b"HTTP/1.1 413"
        refused = httpx.post(f"{url}/v1/chat/completions", content=iter([b" " * 600] * 2000), headers=JSON)
        assert refused.status_code == 413 and "--max-body-bytes" in refused.json()["error"]["message"]
        assert httpx.post(f"{url}/v1/chat/completions", content=json.dumps(BODY).ljust(1000), headers=JSON).is_success


def test_the_bodies_under_way_are_limited_together(engine, template):
    with servers.in_thread(engine, template, max_body_bytes=1000) as url:
        clients = [connect(url, raw_request({"x": "a" * 991})[:-1]) for _ in range(64)]
        servers.wait_until(lambda: httpx.post(f"{url}/v1/cache/plan", json=BODY).status_code == 429)
        for client in clients:
            client.close()
        servers.wait_until(lambda: httpx.post(f"{url}/v1/cache/plan", json=BODY).status_code == 200)


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0) if isinstance(value, dict | list) else 0


TEXTS = st.text('\\"[]{},é')
VALUES = st.recursive(TEXTS | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8)


@given(VALUES)
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
def test_brackets_and_quotes_within_strings_are_not_counted(value):
    for _ in range(64 - depth_of(value)):
        value = [value]
    assert limits.read_json(json.dumps(value, ensure_ascii=False).encode("utf-8-sig")) == value
    with pytest.raises(akv.InputError, match="65 levels"):
        limits.read_json(json.dumps([value]).encode())


def filled(start, unit, end=""):
    """As large a body as is read."""
    return start + unit * ((limits.BODY_BYTES - len(start) - len(end)) // len(unit)) + end


def body_of(**fields):
    return json.dumps(BODY | {"max_tokens": 1} | fields, separators=(",", ":"))


def refused_bodies():
    yield "ten times the size", " " * (10 * limits.BODY_BYTES)
    yield "open brackets", filled("", "[")
    yield "empty lists", filled('{"x":[', "[],", "0]}")
    yield "numbers", filled('{"x":[', "1e1,", "0]}")
    yield "escapes", filled('{"x":"', '\\"')
    yield "a long number", filled('{"seed":', "9", "}")
    yield "a long name", filled('{"', "a", '":1}')
    yield "many fields", json.dumps(dict.fromkeys(range(10**6), 0))
    yield "wrong types", body_of(stop_token_ids=[""] * (2 * 10**6))
    yield "many messages", body_of(messages=[USER] * 400_000)
    yield "many operations", body_of(cache=[{"after": 1}] * 400_000)
    yield "many spans", body_of(cache=[{"after": 3, "drop_tokens": [5] * (2 * 10**6)}])
    yield "a long result", body_of(messages=[USER, {"role": "tool", "content": WORDS * 390_000}])
    yield "a large schema", body_of(tools=tools(1000, "a " * 8000))


def huge_bodies():
    """Within the limits, so each is tokenised before it turns out to be too long for the model."""
    yield "one reply", body_of(messages=[USER, {"role": "assistant", "content": WORDS * 390_000}, USER])
    yield "many messages", body_of(messages=[USER | {"content": f"{n} {WORDS * 23}"} for n in range(16_384)])


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A narrow model with a real tokenizer, in a process that may grow by 3 GB. Gives its URL and its process."""
    folder = tiny.write_config(tmp_path_factory.mktemp("narrow"), vocab_size=49_152, max_position_embeddings=8192)
    options = "--tokenizer-path", tiny.SMOLLM2, "--load-format", "dummy", "--max-running-requests", 4
    with servers.in_process(folder, *options, "--chunked-prefill-size", 128) as (url, child):
        process = psutil.Process(child.pid)
        process.rlimit(resource.RLIMIT_DATA, [process.memory_info().data + 3 * 10**9] * 2)
        yield url, process


def timed_beside_a_stream(url, process, body):
    """The response, its seconds, the longest wait for a token of others' streams, and the most that memory grew."""
    over, times, sizes = threading.Event(), [], [process.memory_info().rss]

    def listen():
        with httpx.Client(timeout=60) as client:
            while not over.is_set():
                asked = BODY | {"stream": True, "max_tokens": 50, "ignore_eos": True, "cache_salt": str(len(times))}
                with client.stream("POST", f"{url}/v1/chat/completions", json=asked) as stream:
                    times.extend(time.monotonic() for _ in stream.raise_for_status().iter_bytes())
                sizes.append(process.memory_info().rss)

    with ThreadPoolExecutor() as threads:
        listening, content = threads.submit(listen), body.encode()
        servers.wait_until(lambda: times)
        began = time.monotonic()
        try:
            response = httpx.post(f"{url}/v1/chat/completions", content=content, headers=JSON, timeout=120)
        finally:
            over.set()
        seconds = time.monotonic() - began
        listening.result()
    return response, seconds, max(later - earlier for earlier, later in pairwise(times)), max(sizes) - sizes[0]


@pytest.mark.slow
@pytest.mark.parametrize(("bodies", "most_seconds"), [(refused_bodies, 10), (huge_bodies, 100)])
def test_the_worst_bodies_are_refused_within_a_cap_and_streams_go_on(capped, bodies, most_seconds):
    """The bounds tell a stall from a busy machine, and no more. The figures are printed."""
    for name, body in bodies():
        response, seconds, gap, growth = timed_beside_a_stream(*capped, body)
        print(f"{name}: {seconds:.2f} s, {growth / 1e6:.0f} MB more, and a stream waited {gap:.2f} s at most")
        assert response.status_code in (400, 413) and len(response.text) < 500
        assert seconds < most_seconds and gap < 4
    assert httpx.get(f"{capped[0]}/health").is_success
