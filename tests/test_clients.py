"""The code of docs/clients.md runs, with the real clients, against the real SmolLM2-135M saying scripted replies."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

import akvjax as akv
from akvjax.serving.app import make_app
from tests import scripts, tiny
from tests.serving import servers

pytestmark = pytest.mark.clients

PAGE = Path(__file__).parents[1] / "docs/clients.md"
FILES = {"attic": "lantern.png", "cellar": "barrel.csv", "garden": "spade.json", "study": "notes.txt"}
ANSWER = "It is in the study."
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def confine(socket, log):
    """Make a `socket` module note each host that it is given, and refuse all but loopback. Clients run this source."""

    def guard(owner, name, host_of):
        original = getattr(owner, name)

        def guarded(*arguments, **options):
            host = host_of(*arguments, **options)
            host = host.decode() if isinstance(host, bytes) else host
            with open(log, "a") as file:  # a client may swallow the error
                print(host, file=file)
            if host not in ("127.0.0.1", "::1", "localhost"):
                raise PermissionError(f"{host} is not loopback")
            return original(*arguments, **options)

        setattr(owner, name, guarded)

    for name in "getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr":
        guard(socket, name, lambda host, *_, **__: host)
    for name in "connect", "connect_ex", "sendto":
        guard(socket.socket, name, lambda *arguments: arguments[-1][0])


def confined_environment(home):
    """Variables under which every Python process is confined, and has no key, proxy or settings of the user's."""
    start = f"import socket, sys\nconfine(socket, {str(home / 'hosts')!r})\n"
    start += "sys.modules['uvloop'] = None\n"  # its sockets are not Python's
    (home / "sitecustomize.py").write_text(inspect.getsource(confine) + start)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    return {"HOME": str(home), "PYTHONPATH": str(home), "PATH": path, "PYTHONUTF8": "1"}


def blocks(heading):
    """The code between a heading of the page and the next."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def policy_of(command):
    words = shlex.split(command)
    assert words[:3] == ["akvjax", "serve", tiny.SMOLLM2]
    return words[words.index("--cache-policy") + 1]


def recording(app, exchanges):
    """An ASGI layer that lists the bytes of each request and of its response."""

    async def record(scope, receive, send):
        exchanges.append((request := bytearray(), response := bytearray()))

        async def receiving():
            request.extend((message := await receive()).get("body", b""))
            return message

        async def sending(message):
            response.extend(message.get("body", b""))
            await send(message)

        await app(scope, receiving, sending)

    return record


class Turn(NamedTuple):
    request: dict
    response: dict
    """Of a stream, the last chunk."""
    prompt: list[int]
    reply: list[int]


@pytest.fixture(scope="module")
def template():
    return akv.ChatTemplate(tiny.SMOLLM2)


@pytest.fixture(scope="module")
def roomy_engine():
    return akv.Engine(tiny.SMOLLM2, max_total_tokens=4096, max_running_requests=1)


@pytest.fixture
def converse(engine, template, tmp_path, tmp_path_factory):
    """Runs a client's code in a folder of `FILES`, against the server of a command. Gives the turns and the output."""
    for folder, name in FILES.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).touch()

    def run(serve, interpreter, code, replies):
        home, exchanges = tmp_path_factory.mktemp("home"), []
        with (
            mock.patch("akvjax.serving.server.make_app", lambda traffic: recording(make_app(traffic), exchanges)),
            scripts.saying(engine, template, replies) as histories,
            servers.in_thread(engine, template, cache_policy=policy_of(serve)) as url,
        ):
            client = subprocess.run(
                [interpreter, "-c", code.replace("http://127.0.0.1:30000", url)],
                input="\n" * 20,  # Enter, whenever mini asks
                cwd=tmp_path,
                env=confined_environment(home) | {"MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1"},
                capture_output=True,
                text=True,
                timeout=180,
            )
        assert client.returncode == 0, client.stdout + client.stderr
        assert set((home / "hosts").read_text().split()) == {"127.0.0.1"}
        turns = []
        for (request, response), history, reply in zip(exchanges, histories, replies, strict=True):
            last = response.removesuffix(b"\n\ndata: [DONE]\n\n").split(b"\n\n")[-1].removeprefix(b"data: ")
            said = template.tokenizer.encode(reply, add_special_tokens=False).ids
            turns.append(Turn(json.loads(request), json.loads(last), history.tokens.tolist(), said))
        return turns, client.stdout

    return run


def calls(tool, parameter, prefix=""):
    """A call for each folder. The third is spaced unlike the template's, so the next prompt spells it differently."""
    replies = [scripts.call(tool, **{parameter: prefix + folder}) for folder in FILES]
    replies[1] = f"Not there.\n{replies[1]}"
    replies[2] = replies[2].replace('": ', '":')
    return replies


def check(turns, role):
    """The tools ran, all but the last two results were dropped, and nothing cached was computed again."""
    assert len(turns) == len(FILES) + 1
    messages = turns[-1].request["messages"]
    results = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, name in zip(results, FILES.values(), strict=True):
        assert messages[index]["role"] == role
        assert name in messages[index]["content"]

    drops = [
        {"after": after, "drop": [old], "reposition": False}
        for old, after in zip(results[:-2], results[2:], strict=True)
    ]
    assert [turn.response["cache"]["ops"] for turn in turns] == [[], [], [], drops[:1], drops]
    assert turns[-1].response["usage"]["prompt_tokens_details"]["drop_skipped_tokens"] > 0

    for before, turn in pairwise(turns):
        usage, shared = turn.response["usage"], len(os.path.commonprefix([before.prompt + before.reply, turn.prompt]))
        computed = usage["prompt_tokens"] - sum(usage["prompt_tokens_details"].values())
        assert usage["prompt_tokens"] == len(turn.prompt)
        assert shared >= len(before.prompt)  # only the last reply can be re-tokenised
        assert 0 < computed <= len(turn.prompt) - shared


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", ["openai", "OpenAI Agents SDK"])
def test_an_sdk(converse, client, stream):
    (serve,), (setup, whole, streamed) = blocks("Clients"), blocks(client)
    code = setup + (streamed if stream else whole)
    turns, printed = converse(serve, sys.executable, code, [*calls("list_folder", "path"), ANSWER])
    check(turns, "tool")
    assert {bool(turn.request.get("stream")) for turn in turns} == {stream}
    assert ANSWER in printed


def test_mini_swe_agent(converse):
    (serve,), (variables, command) = blocks("Clients"), blocks("mini-swe-agent")
    replies = [*calls("bash", "command", "ls "), scripts.call("bash", command=SUBMIT)]
    check(converse(serve, "sh", variables + command, replies)[0], "tool")


def test_mini_swe_agent_in_text_mode(converse):
    (variables, _), (serve, command) = blocks("mini-swe-agent"), blocks("Text mode")
    lines = [*(f"ls {folder}" for folder in FILES), SUBMIT]
    replies = [f"THOUGHT: Next.\n\n```mswea_bash_command\n{line}\n```" for line in lines]
    check(converse(serve, "sh", variables + command, replies)[0], "user")


def test_the_guard_refuses_other_hosts_before_any_call(tmp_path):
    socket, log = mock.Mock(), tmp_path / "hosts"
    resolve, connect = socket.getaddrinfo, socket.socket.connect
    confine(socket, log)
    with pytest.raises(PermissionError):
        socket.getaddrinfo("elsewhere.invalid", 443)
    with pytest.raises(PermissionError):
        socket.socket.connect(mock.sentinel.socket, ("elsewhere.invalid", 443))
    socket.getaddrinfo(b"127.0.0.1", 80)
    resolve.assert_called_once_with(b"127.0.0.1", 80)
    connect.assert_not_called()
    assert log.read_text().split() == ["elsewhere.invalid", "elsewhere.invalid", "127.0.0.1"]
