"""Real servers on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from akvjax.serving.server import Server
from akvjax.serving.service import Service
from akvjax.serving.settings import Settings

MESSAGES = [{"role": role, "content": f"the quick {role}"} for role in ("system", "user", "assistant", "user")]
BODY = {"model": "any", "messages": MESSAGES, "temperature": 0, "max_tokens": 12, "logprobs": True}


def events(response):
    """The chunks of a stream."""
    *chunks, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def computed(usage):
    return usage["prompt_tokens"] - sum(usage["prompt_tokens_details"].values())


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def metrics(url, **options):
    """Each sample's value, by its name and the values of its labels."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", **options).raise_for_status().text)
    return {" ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples}


def raw_request(body, route="chat/completions"):
    content = json.dumps(body)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


def connect(url, data):
    """A client that has sent these bytes, and reads nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    connection.sendall(data)
    return connection


def start(engine, template, cache_policy=None, **settings):
    service = Service(engine, template, name="tiny", cache_policy=cache_policy)
    return Server(lambda: service, Settings(port=0, **settings))


@contextmanager
def in_thread(engine, template, **options):
    with start(engine, template, **options) as server:
        yield server.url


def _pass_on(lines):
    sys.stderr.writelines(line for line in lines if " INFO " not in line)


@contextmanager
def in_process(*arguments, program=("-m", "akvjax"), listen=_pass_on, env=None):
    """`akvjax serve` with these arguments. Gives its URL and its process. `listen` gets its log, once it is ready."""
    command, said = [sys.executable, *program, "serve", "--port", "0", *map(str, arguments)], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        try:
            for line in process.stderr:
                said.append(line)
                if ready := re.search(r"Ready at (\S+)/v1", line):
                    threading.Thread(target=listen, args=(process.stderr,), daemon=True).start()
                    yield ready[1], process
                    return
            raise AssertionError("".join(said))
        finally:
            process.terminate()
            process.wait()
