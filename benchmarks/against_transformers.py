"""Prefill and decode on a CPU: akvjax with its defaults, in process and over HTTP, against float32 transformers.

The three take turns, round after round, and each figure is a median. Run it with nothing else running.
It needs the `test` and `parity` extras.
"""

import argparse
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil
import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import akvjax as akv
from benchmarks.ours import MODEL, STEPS, random_ids, serving, timed

ROWS = [(1, 200, 0), (1, 512, 0), (1, 2048, 0), (1, 256, STEPS), (8, 256, STEPS), (1, 2048, STEPS), (8, 2048, STEPS)]
"""Batch, prompt length and decode steps. With no steps the prefill is timed; with steps, only they are."""

Prompts = list[list[dict[str, str]]]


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


def time_library(model: object, ids: list[int], capacity: int) -> float:
    """`append` of one token at a time, in a Python loop that reads each choice."""
    cache, logits = akv.replay(model, akv.History().append(ids), logits="last", capacity=capacity)

    def decode(steps: int) -> None:
        nonlocal cache, logits
        for _ in range(steps):
            cache, logits = akv.append(model, cache, [int(logits.argmax())])
        logits.block_until_ready()

    decode(2)  # compiles
    return timed(lambda: decode(STEPS))


def add_row(table: Table, label: str, rounds: list[list[float]]) -> None:
    theirs, *ours = map(median, zip(*rounds, strict=True))
    table.add_row(label, f"{theirs:.0f}", *(text for rate in ours for text in (f"{rate:.0f}", f"{rate / theirs:.1f}×")))


def compare_library(name: str, rounds: int, seed: int) -> Table:
    model, random = akv.load(name), np.random.default_rng(seed)
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    table = Table("tokens/s", "transformers", "append", "ratio")
    for length, capacity in (100, 256), (700, 1024), (3000, 4096):
        ids = random_ids(random, length)
        times = [
            (time_transformers(peer, [np.array(ids)], STEPS), time_library(model, ids, capacity)) for _ in range(rounds)
        ]
        add_row(table, f"after {length:,}, in {capacity:,} slots", [[STEPS / each for each in row] for row in times])
    return table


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
        label = f"decode, batch {batch}, after {length:,}" if steps else f"prefill of {length:,}"
        add_row(table, label, [measure(batch, length, steps) for _ in range(rounds)])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--only", choices=("library", "server"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options, show = parser.parse_args(), Console(width=100).print
    if options.only != "server":
        show(compare_library(options.model, options.rounds, options.seed))
    if options.only != "library":
        with serving(options.model) as server:
            print(f"The server was ready in {server.ready_in:.1f} s")
            show(compare(options.model, server.url, options.rounds, options.seed))
            print(f"The server's resident memory: {psutil.Process(server.pid).memory_info().rss / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
