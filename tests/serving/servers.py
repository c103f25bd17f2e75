"""Real servers on loopback."""

import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

from akvjax.serving.app import make_app
from akvjax.serving.server import listening
from akvjax.serving.service import Service

MESSAGES = [{"role": role, "content": f"the quick {role}"} for role in ("system", "user", "assistant", "user")]
BODY = {"model": "any", "messages": MESSAGES, "temperature": 0, "max_tokens": 12, "logprobs": True}


def events(response):
    """The chunks of a stream."""
    *chunks, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def computed(usage):
    return usage["prompt_tokens"] - sum(usage["prompt_tokens_details"].values())


@contextmanager
def in_thread(engine, template, **options):
    app, stop = make_app(), threading.Event()
    app.state.service = Service(engine, template, name="tiny", **options)
    loop = threading.Thread(target=engine.run, args=(stop,))
    loop.start()
    try:
        with listening(app, "127.0.0.1", 0) as url:
            yield url
    finally:
        stop.set()
        loop.join()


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
