"""Real servers on loopback."""

import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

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


def start(engine, template, cache_policy=None, **settings):
    service = Service(engine, template, name="tiny", cache_policy=cache_policy)
    return Server(lambda: service, Settings(port=0, **settings))


@contextmanager
def in_thread(engine, template, **options):
    with start(engine, template, **options) as server:
        yield server.url


@contextmanager
def in_process(*arguments):
    """`akvjax serve` with these arguments. Gives its URL and its process."""
    command, said = [sys.executable, "-m", "akvjax", "serve", "--port", "0", *map(str, arguments)], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                said.append(line)
                if ready := re.search(r"Ready at (\S+)/v1", line):
                    threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
                    yield ready[1], process
                    return
            raise AssertionError("".join(said))
        finally:
            process.terminate()
            process.wait()
