"""The code and the commands of docs/serving.md run."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

import akvjax as akv
from tests.serving import servers
from tests.serving.servers import computed, wait_until

PAGE = (Path(__file__).parents[2] / "docs/serving.md").read_text()
KEY = {"authorization": "Bearer key"}
AGENTS, TURNS, FATAL = 6, 7, 4


@pytest.mark.slow
def test_the_python(capsys):
    exec(*re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), names := {})
    assert names["answer"].choices[0].message.content and "<Trie of" in capsys.readouterr().out


@contextmanager
def router(replicas):
    """The page's command, with other ports."""
    command, port = re.search(r"smg launch.*?(?=```)", PAGE, re.DOTALL)[0], servers.free_port()
    changes = {"http://127.0.0.1:30001": replicas[0], "http://127.0.0.1:30002": replicas[1], "$AKVJAX_API_KEY": "key"}
    changes |= {"30000": port, "29000": servers.free_port(), "smg": Path(sys.executable).with_name("smg")}
    words = [str(changes.get(word, word)) for word in shlex.split(command.replace("\\\n", ""))]

    def ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/readiness").json().get("healthy_workers") == 2

    with subprocess.Popen(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            wait_until(ready, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def body_of(agent, turn):
    messages = [{"role": "user", "content": f"{agent} the quick brown fox " * 4}]
    for number in range(turn + 1):
        result = {"role": "tool", "tool_call_id": "call", "content": f"rain keeps falling {number}"}
        messages += {"role": "assistant", "content": "lazy"}, result
    policy = {"type": "rolling_drop", "keep": 2, "reposition_at": 100}
    asked = {"max_tokens": 30, "seed": turn, "ignore_eos": True, "logprobs": True, "cache_salt": "team"}
    return {"model": "tiny", "messages": messages, "cache_policy": policy} | asked


@pytest.mark.clients
def test_conversations_go_on_with_the_same_answers_when_a_replica_is_killed(folder, engine, template):
    def take_turn(agent, turn):
        response = httpx.post(f"{url}/v1/chat/completions", json=body_of(agent, turn), headers=KEY, timeout=120)
        assert response.is_success, response.text
        return response.json()

    def tokens_reused(replica):
        return servers.metrics(replica, headers=KEY)["akvjax_tokens_total cached"]

    options = "--load-format", "dummy", "--dtype", "float32", "--served-model-name", "tiny", "--max-total-tokens", 4096
    options += "--max-running-requests", 1, "--chunked-prefill-size", 8
    with ExitStack() as stack, ThreadPoolExecutor(AGENTS) as threads:
        started = [servers.in_process(folder, *options, env={"AKVJAX_API_KEY": "key"}) for _ in range(2)]
        replicas = dict(map(stack.enter_context, started))
        url, answers = stack.enter_context(router(list(replicas))), []
        for turn in range(TURNS):
            if turn == FATAL:  # the busier one takes its share of this turn's requests, and dies with them
                doomed = replicas.pop(max(replicas, key=tokens_reused))
                doomed.send_signal(signal.SIGSTOP)
                threading.Timer(1, doomed.kill).start()
            answers.append(list(threads.map(take_turn, range(AGENTS), [turn] * AGENTS)))
        assert servers.metrics(*replicas, headers=KEY)["akvjax_restores_total"] >= 2

    alone = akv.Service(engine, template)
    for turn, row in enumerate(answers):
        for agent, answer in enumerate(row):
            expected = alone.chat(body_of(agent, turn))
            found, wanted = (one["choices"][0]["logprobs"]["content"] for one in (answer, expected))
            assert answer["cache"] == expected["cache"]
            assert answer["choices"][0]["message"] == expected["choices"][0]["message"]
            assert [one["logprob"] for one in found] == pytest.approx([one["logprob"] for one in wanted], abs=1e-4)
    # But for the first and the fatal one, the router takes a turn to the replica that had the one before.
    assert sum(computed(answer["usage"]) < 70 for row in answers for answer in row) >= AGENTS * (TURNS - 2)
    assert answers[-1][0]["cache"]["ops"][-1]["reposition"]
