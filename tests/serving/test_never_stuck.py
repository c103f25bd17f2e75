"""Whatever a client or the engine does, every other client gets an answer or an error, and the pages come back."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import httpx
import pytest

import akvjax as akv
from akvjax.serving import app, listener
from akvjax.serving.service import Service
from tests.serving import servers
from tests.serving.servers import BODY, connect, events, metrics, raw_request, wait_until

LONG = BODY | {"max_tokens": 500, "ignore_eos": True}
CHATS = "akvjax_requests_total /v1/chat/completions"


@pytest.fixture
def server(engine, template):
    with servers.start(engine, template, max_queued_requests=2, drain_timeout=5) as server:
        yield server


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as threads:
        yield threads


def ask(server, body=BODY):
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)


def under_way(engine):
    return engine.stats.running + engine.stats.waiting


def error_of(response):
    return (events(response)[-1] if response.status_code == 200 else response.json())["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "in prefill", "in decode"])
def test_a_client_that_hangs_up_gives_its_pages_back(server, engine, steps, threads, stage, stream):
    before = engine.stats.totals.tokens.copy()
    ahead = threads.submit(ask, server, BODY | {"n": 8, "max_tokens": 3}) if stage == "queued" else None
    wait_until(lambda: under_way(engine) == 8 * bool(ahead))
    body = LONG | {"messages": [{"role": "user", "content": "~" * 400}], "stream": stream}
    with connect(server.url, raw_request(body)):
        wait_until(lambda: under_way(engine) == 8 * bool(ahead) + 1 and engine.pinned_tokens)
        if stage == "in decode":
            steps.release(6)
            wait_until(lambda: engine.stats.totals.tokens["generated"] == before["generated"] + 3)
    wait_until(lambda: metrics(server.url).get(f"{CHATS} 499"))
    steps.free()
    wait_until(lambda: not under_way(engine))
    done = engine.stats.totals.tokens - before
    assert not engine.pinned_tokens and (not ahead or ahead.result().status_code == 200)
    assert done["generated"] <= {"queued": 24, "in prefill": 0, "in decode": 4}[stage]
    assert (done["computed"] > 400) == (stage == "in decode")


def test_a_client_that_hangs_up_while_it_is_tokenised_or_still_sending_costs_nothing(server, engine, monkeypatch):
    def start(*arguments):
        client.close()
        time.sleep(0.05)
        return real(*arguments)

    real, before = Service.start, engine.stats.totals.tokens["generated"]
    monkeypatch.setattr(Service, "start", start)
    client = connect(server.url, b"")
    client.sendall(raw_request(LONG))
    connect(server.url, raw_request(LONG)[:-5]).close()
    wait_until(lambda: metrics(server.url).get(f"{CHATS} 499") == 2 and not under_way(engine))
    assert engine.stats.totals.tokens["generated"] - before < 400 and not engine.pinned_tokens


def test_a_hang_up_is_seen_after_bytes_beyond_the_request_too(server, engine, steps):
    with connect(server.url, raw_request(LONG)) as client:
        wait_until(lambda: engine.pinned_tokens)
        client.sendall(b"GET /health")
        time.sleep(0.1)
    wait_until(lambda: metrics(server.url).get(f"{CHATS} 499"))
    steps.free()


def test_a_client_that_stops_reading_is_cut_off(server, engine, steps, monkeypatch):
    monkeypatch.setattr(listener, "_PATIENCE", 0.5)
    with connect(server.url, raw_request(LONG | {"stream": True, "n": 8, "top_logprobs": 20})):
        steps.release(100)  # over a megabyte of chunks
        wait_until(lambda: metrics(server.url).get(f"{CHATS} 499"))
        steps.free()
        wait_until(lambda: not under_way(engine))
    assert not engine.pinned_tokens


def test_a_client_that_waits_for_the_engine_is_not(server, steps, threads, monkeypatch):
    monkeypatch.setattr(listener, "_PATIENCE", 0.5)
    answers = [threads.submit(ask, server, BODY | {"stream": stream}) for stream in (False, True)]
    time.sleep(1.6)
    steps.free()
    assert answers[0].result().json()["choices"] and events(answers[1].result())[-1]["cache"]


@pytest.mark.parametrize("sent", [0, 20, -5], ids=["nothing", "half a head", "half a body"])
def test_a_request_that_never_arrives_is_given_up(server, monkeypatch, sent):
    monkeypatch.setattr(listener, "_PATIENCE", 0.5)
    monkeypatch.setattr(app, "_BODY_SECONDS", 0.3)
    with connect(server.url, raw_request(BODY)[:sent]) as client:
        assert client.recv(12) == (b"HTTP/1.1 408" if sent < 0 else b"")


def test_overload_gets_429_and_those_taken_on_are_served(server, engine, steps, threads):
    taken = [threads.submit(ask, server, BODY | {"n": n}) for n in (1, 1, 7)]
    wait_until(lambda: under_way(engine) == 9)
    assert ask(server, BODY | {"n": 2}).status_code == 429  # each choice takes a place, and there are 8 and 2
    taken.append(threads.submit(ask, server))
    wait_until(lambda: under_way(engine) == 10)
    refused = ask(server, BODY | {"stream": True})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1") and "queue is full" in error_of(refused)
    assert httpx.get(f"{server.url}/health").status_code == 200
    steps.free()
    assert [answer.result().status_code for answer in taken] == [200] * 4
    assert len(ask(server, BODY | {"n": 30}).json()["choices"]) == 30  # alone, it may be wider than the queue


def test_a_flush_or_a_look_at_the_trie_is_not_kept_waiting_by_a_busy_engine(engine, template):
    with servers.start(engine, template) as server, connect(server.url, raw_request(LONG | {"n": 64})):
        wait_until(lambda: engine.stats.running)
        assert httpx.post(f"{server.url}/flush_cache", timeout=60).status_code == 200
        assert server.engine.trie.nodes and engine.stats.waiting


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_its_steps_spares_the_others(server, engine, steps, threads, monkeypatch, stream):
    def choose(step, hidden):
        if any(sequence.request.seed == 13 and sequence.request.tokens for sequence, _ in step.sampled):
            raise MemoryError("out of luck")
        return real(step, hidden)

    real = engine._runner.choose
    monkeypatch.setattr(engine._runner, "choose", choose)
    bodies = [BODY | {"seed": seed, "temperature": 1, "stream": stream and seed == 13} for seed in range(10, 16)]
    answers = [threads.submit(ask, server, body) for body in bodies]
    wait_until(lambda: under_way(engine) == 6)
    steps.free()
    for body, answer in zip(bodies, answers, strict=True):
        if body["seed"] == 13:
            assert answer.result().status_code == (200 if stream else 500) and "luck" in error_of(answer.result())
        else:
            assert answer.result().json()["choices"][0]["message"] == ask(server, body).json()["choices"][0]["message"]
    assert metrics(server.url)[f"{CHATS} 500"] == 1


@pytest.mark.parametrize("fault", [RuntimeError("the device is lost"), SystemExit(), None], ids=repr)
def test_if_the_engine_dies_or_hangs_everyone_is_told(engine, template, steps, threads, monkeypatch, fault):
    def broken(*_):
        raise fault

    doomed, others = copy(engine), set(threading.enumerate())
    doomed._inbox, doomed._flushes = deque(), deque()
    doomed._clear()
    with servers.start(doomed, template) as server:
        answers = [threads.submit(ask, server, LONG | {"stream": number % 2 == 0}) for number in range(12)]
        wait_until(lambda: under_way(doomed) == 12 and doomed.pinned_tokens)
        answers.append(threads.submit(httpx.post, f"{server.url}/flush_cache", timeout=60))
        wait_until(lambda: doomed._flushes)
        if fault:
            monkeypatch.setattr(engine._runner, "choose", broken)
            steps.free()
        else:
            wait_until(lambda: doomed.stats.stepping_for)
            doomed._step_began -= 300
        assert all("engine" in error_of(answer.result()) for answer in answers[: 12 if fault else 13])
        wait_until(lambda: server.failure)
        assert httpx.get(f"{server.url}/health").status_code == ask(server).status_code == 503
        assert "engine has died" in error_of(ask(server)) and ("watchdog" in server.failure) == (not fault)
    steps.free()
    wait_until(lambda: not any(thread.name == "akvjax engine" for thread in set(threading.enumerate()) - others))
    if isinstance(fault, Exception):
        with pytest.raises(akv.EngineDiedError, match="the device is lost"):
            doomed.submit(akv.History().append([1]))


def test_closing_lets_requests_end_and_refuses_new_ones(server, engine, steps, threads):
    answers = [threads.submit(ask, server, BODY | {"stream": stream}) for stream in (False, True)]
    wait_until(lambda: under_way(engine) == 2)
    closing = threads.submit(server.close, 60)
    wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
    assert ask(server).status_code == 503 and not closing.done()
    steps.free()
    assert answers[0].result().json()["usage"]["completion_tokens"] == 12
    assert events(answers[1].result())[-1]["choices"][0]["finish_reason"] == "length"
    closing.result()
    socket.create_server(("127.0.0.1", httpx.URL(server.url).port)).close()


def test_requests_that_outlast_the_drain_get_an_error(server, engine, steps, threads):
    answers = [threads.submit(ask, server, LONG | {"stream": stream}) for stream in (False, True)]
    wait_until(lambda: under_way(engine) == 2)
    with connect(server.url, raw_request(BODY)[:-5]) as sending:
        wait_until(lambda: len(server._traffic._visits) == 3)
        closing = threads.submit(server.close, 0.1)
        assert sending.recv(12) == b"HTTP/1.1 503"
    assert all("stopping" in error_of(answer.result()) for answer in answers)
    steps.free()
    closing.result()
    assert not engine.pinned_tokens


TINY = "--load-format", "dummy", "--max-total-tokens", 2048, "--max-running-requests", 1, "--chunked-prefill-size", 8


@pytest.mark.slow
def test_sigterm_drains_and_then_exits_though_nobody_reads_the_log(folder):
    with (
        servers.in_process(folder, *TINY, listen=lambda _: None) as (url, process),
        httpx.Client(base_url=f"{url}/v1", timeout=60) as client,
    ):
        for _ in range(2000):  # more lines than a pipe holds
            client.get("models")
        with client.stream("POST", "chat/completions", json=LONG | {"stream": True, "n": 4, "logprobs": False}) as made:
            process.send_signal(signal.SIGTERM)
            *chunks, done = filter(None, made.iter_lines())
        reasons = [json.loads(chunk.removeprefix("data: "))["choices"][0]["finish_reason"] for chunk in chunks]
        assert (list(filter(None, reasons)), done) == (["length"] * 4, "data: [DONE]")
        assert process.wait(20) == 0


@pytest.mark.slow
def test_sigterm_ends_a_server_that_is_still_loading(folder):
    stall = "import akvjax.serving.server as server, time; server.Engine = lambda *_, **__: time.sleep(999)"
    command = sys.executable, "-c", f"{stall}; from akvjax.cli import main; main()", "serve", folder, "--port", "0"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("Loading" in line for line in process.stderr)
        process.terminate()
        assert process.wait(20) == 0


@pytest.mark.slow
def test_the_command_exits_with_an_error_if_its_engine_hangs(folder):
    hang = "from akvjax.serving.runner import Runner; import time; Runner.choose = lambda *_: time.sleep(999)"
    program = "-c", f"{hang}; from akvjax.cli import main; main()"
    with servers.in_process(folder, *TINY, "--watchdog-timeout", 1, program=program) as (url, process):
        assert httpx.post(f"{url}/v1/chat/completions", json=BODY, timeout=60).status_code == 503
        assert process.wait(20) == 1
