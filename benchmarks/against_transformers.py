"""Prefill and decode on a CPU: akvjax with its defaults, in process and over HTTP, against float32 transformers.

The three take turns, round after round, and each figure is a median. Run it with nothing else running.
It needs the `test` and `parity` extras.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
import numpy as np
import psutil
import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

import akvjax as akv

STEPS = 32
ROWS = [(1, 200, 0), (1, 512, 0), (1, 2048, 0), (1, 256, STEPS), (8, 256, STEPS), (1, 2048, STEPS), (8, 2048, STEPS)]
"""Batch, prompt length and decode steps. With no steps the prefill is timed; with steps, only they are."""

Prompts = list[list[dict[str, str]]]


def timed(action: Callable[[], object]) -> float:
    time.sleep(0.2)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def time_served(generate: Callable[[int], object], steps: int) -> float:
    """Once a prompt is cached, each token costs one step, and the request's own overhead is counted against it."""
    prefill = timed(lambda: generate(1))
    return timed(lambda: generate(steps)) if steps else prefill


@torch.inference_mode()
def time_transformers(model: torch.nn.Module, ids: list[np.ndarray], steps: int) -> float:
    """A bare loop, which is faster than `generate`. The rows of a batch share one untimed prefill."""
    prompt = torch.tensor(ids[0].tolist())[None]
    if not steps:
        return timed(lambda: model(prompt, logits_to_keep=1))
    cache = model(prompt[:, :-1], logits_to_keep=1).cache
    cache.batch_repeat_interleave(len(ids))

    def decode() -> None:
        tokens = torch.tensor([[row[-2]] for row in ids])
        for _ in range(steps):
            tokens = model(tokens, cache=cache).logits.argmax(-1)

    return timed(decode)


def make_prompts(template: akv.ChatTemplate, random: np.random.Generator, batch: int, length: int) -> Prompts:
    """Random words of one token each, so that only the template's first tokens are ever cached."""
    words = sorted(f" {word[1:]}" for word in template.tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,}", word))
    words = [word for word in words if len(template.tokenizer.encode(word, add_special_tokens=False)) == 1]
    count = length - len(template.history([{"role": "system", "content": "A"}]))
    return [[{"role": "system", "content": "A" + "".join(random.choice(words, count))}] for _ in range(batch)]


def compare(name: str, url: str, rounds: int, seed: int) -> Table:
    template, engine, random = akv.ChatTemplate(name), akv.Engine(name), np.random.default_rng(seed)
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    client, threads = httpx.Client(base_url=url, timeout=600), ThreadPoolExecutor(8)

    def measure(batch: int, length: int, steps: int) -> list[float]:
        prompts = make_prompts(template, random, batch, length)
        histories = [template.history(messages) for messages in prompts]

        def in_process(count: int) -> None:
            engine.generate(histories, akv.Sampling(max_tokens=count, temperature=0, ignore_eos=True))

        def over_http(count: int) -> None:
            bodies = [{"messages": each, "max_tokens": count, "temperature": 0, "ignore_eos": True} for each in prompts]
            list(threads.map(lambda body: client.post("/chat/completions", json=body).raise_for_status(), bodies))

        theirs = time_transformers(peer, [history.tokens for history in histories], steps)
        seconds = theirs, time_served(in_process, steps), time_served(over_http, steps)
        return [batch * (steps or length) / each for each in seconds]

    table = Table("tokens/s", "transformers", "Engine", "ratio", "HTTP", "ratio")
    measure(1, 64, 4)
    for batch, length, steps in ROWS:
        theirs, *ours = map(median, zip(*(measure(batch, length, steps) for _ in range(rounds)), strict=True))
        label = f"decode, batch {batch}, after {length:,}" if steps else f"prefill of {length:,}"
        table.add_row(
            label, f"{theirs:.0f}", *(text for rate in ours for text in (f"{rate:.0f}", f"{rate / theirs:.1f}×"))
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options, start = parser.parse_args(), time.perf_counter()
    command = [sys.executable, "-m", "akvjax", "serve", options.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(filter(None, (re.search(r"Ready at (\S+): (.*)", line) for line in server.stderr)))
            print(f"The server was ready in {time.perf_counter() - start:.0f} s: {ready[2]}")
            Console(width=100).print(compare(options.model, ready[1], options.rounds, options.seed))
            print(f"The server's resident memory: {psutil.Process(server.pid).memory_info().rss / 1e9:.2f} GB")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
