"""akvjax's side of the CPU benchmarks: engines, servers, and the clocks that time them."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import httpx
import numpy as np

import akvjax as akv
from akvjax.serving import server as in_process
from akvjax.serving.settings import Settings
from benchmarks import presets

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 32
GREEDY = akv.Sampling(max_tokens=1, temperature=0, ignore_eos=True)


class Server(NamedTuple):
    url: str
    pid: int
    ready_in: float
    """Seconds."""


@contextmanager
def serving(model: str, *options: str) -> Iterator[Server]:
    command, start = [sys.executable, "-m", "akvjax", "serve", model, "--port", "0", *options], time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if ready := re.search(r"Ready at (\S+):", line):
                    break
            else:
                raise SystemExit(f"The server did not start: {line}")
            yield Server(ready[1], server.pid, time.perf_counter() - start)
        finally:
            if server.poll() is not None:
                print(f"The server ended with status {server.returncode}: {server.stderr.read()}", file=sys.stderr)
            server.terminate()


@contextmanager
def client_of(engine: akv.Engine) -> Iterator[httpx.Client]:
    """Of a server in this process."""
    with (
        in_process.Server(lambda: akv.Service(engine, akv.ChatTemplate(MODEL)), Settings(port=0)) as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=600) as client,
    ):
        yield client


def narrow_engine(slots: int = 2**19) -> akv.Engine:
    """With an empty cache, `MODEL`'s vocabulary and one narrow layer, so that what takes time is the host's work."""
    (engine := _narrow_engine(slots)).flush()
    return engine


@cache
def _narrow_engine(slots: int) -> akv.Engine:
    shape = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 64)
    shape |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    folder = presets.folder("qwen3-8b", **shape, vocab_size=49_152, max_position_embeddings=2**17)
    return akv.Engine(folder, load_format="dummy", max_total_tokens=slots, max_running_requests=64)


def timed(action: Callable[[], object]) -> float:
    time.sleep(0.2)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def random_ids(random: np.random.Generator, count: int) -> list[int]:
    return random.integers(100, 32_000, count).tolist()


def step_seconds(engine: akv.Engine, histories: list[akv.History], sampling: akv.Sampling = GREEDY) -> float:
    """From one token to the next, once every request is decoding: the mean of `STEPS`, host work included."""
    made: list[list[object]] = [[] for _ in histories]
    endless = replace(sampling, max_tokens=None)
    futures = [engine.submit(history, endless, tokens.append) for history, tokens in zip(histories, made, strict=True)]
    while not all(made):
        engine.step()
    seconds = timed(lambda: [engine.step() for _ in range(STEPS)]) / STEPS
    assert all(future.cancel() for future in futures), "a request ended early"
    while engine.step():
        pass
    return seconds
