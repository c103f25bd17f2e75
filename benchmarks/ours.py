"""akvjax's side of the CPU benchmarks: an engine's steps, timed, and a server in another process."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import akvjax as akv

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
            server.terminate()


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
