"""Whether each feature's cost grows faster than its job: every row is timed at one size, and at ten times that.

    python benchmarks/scaling.py [--only PATTERN] [--seed N]

The model has one narrow layer, so that what shows is the host's work.
"""

import argparse
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import akvjax as akv
from akvjax.cache.history import Edit
from benchmarks.host_work import conversation
from benchmarks.ours import GREEDY, client_of, narrow_engine, random_ids

ROUNDS, TURN = 3, 170
Random = np.random.Generator
Work = Callable[[], object]


def rolling(ids: list[int], turn: int = TURN, keep: int = 12) -> akv.History:
    ends = range((keep + 2) * turn, len(ids), turn)
    return akv.History().extend(ids, [Edit(at, [(at - (keep + 1) * turn, at - keep * turn)], True) for at in ends])


def history_of_turns(turns: int, random: Random) -> Iterator[Work]:
    ids = random_ids(random, turns * TURN)
    yield lambda: rolling(ids)


def cold_restore(tokens: int, random: Random) -> Iterator[Work]:
    engine, history = narrow_engine(), rolling(random_ids(random, tokens))
    yield lambda: engine.generate(history, GREEDY)


def warm_turn(tokens: int, random: Random) -> Iterator[Work]:
    engine, ids = narrow_engine(), random_ids(random, tokens)
    engine.generate(rolling(ids[:-TURN]), GREEDY)
    history = rolling(ids)
    yield lambda: engine.generate(history, GREEDY)


def long_reply(tokens: int, random: Random) -> Iterator[Work]:
    engine, sampling = narrow_engine(), akv.Sampling(tokens, ignore_eos=True, frequency_penalty=0.5)
    yield lambda: engine.generate(akv.History().append(random_ids(random, 9)), sampling)


def queue(requests: int, random: Random) -> Iterator[Work]:
    engine, histories = narrow_engine(), [akv.History().append(random_ids(random, 23)) for _ in range(requests)]
    yield lambda: engine.generate(histories, replace(GREEDY, max_tokens=3))


def eviction(conversations: int, random: Random) -> Iterator[Work]:
    """Two turns of each, in a pool that holds five."""
    engine, talks = narrow_engine(2**11), [random_ids(random, 900) for _ in range(conversations)]
    turns = [[rolling(ids[:stop], 60, 4) for ids in talks] for stop in (840, 900)]
    yield lambda: [engine.generate(histories, GREEDY) for histories in turns]


def full_trie(nodes: int, random: Random) -> Iterator[Work]:
    """The same 100 new requests, whatever the trie holds."""
    engine = narrow_engine()
    engine.generate([rolling(random_ids(random, 2 * 104), 2, 2) for _ in range(nodes // 100)], GREEDY)
    assert len(engine.trie.nodes) >= nodes
    histories = [rolling(random_ids(random, 50), 5, 2) for _ in range(100)]
    yield lambda: engine.generate(histories, GREEDY)


def next_request(messages: int, random: Random) -> Iterator[Work]:
    """Of about 500 tokens a message."""
    talk = conversation(messages + 2, int(random.integers(2**30)))
    body = {"max_tokens": 1, "cache_policy": "rolling_drop:12"}
    with client_of(narrow_engine()) as client:
        client.post("/chat/completions", json=body | {"messages": talk[:-2]}).raise_for_status()
        yield lambda: client.post("/chat/completions", json=body | {"messages": talk}).raise_for_status()


def stream(tokens: int, random: Random, clients: int = 1) -> Iterator[Work]:
    body = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "logprobs": True, "top_logprobs": 5}
    bodies = [body | {"messages": [{"role": "user", "content": str(random.random())}]} for _ in range(clients)]
    with client_of(narrow_engine()) as client, ThreadPoolExecutor(clients) as threads:
        yield lambda: [*threads.map(lambda one: client.post("/chat/completions", json=one).raise_for_status(), bodies)]


def streams(clients: int, random: Random) -> Iterator[Work]:
    return stream(50, random, clients)


ROWS: list[tuple[str, Callable[[int, Random], Iterator[Work]], int]] = [
    ("a `History` of a rolling drop, turns", history_of_turns, 700),
    ("`Engine`, a cold restore of a rolling drop, tokens", cold_restore, 10_000),
    ("`Engine`, one more turn of it, tokens", warm_turn, 10_000),
    ("`Engine`, a reply with a penalty, tokens", long_reply, 300),
    ("`Engine`, a queue, requests", queue, 300),
    ("`Engine`, eviction under pressure, conversations", eviction, 30),
    ("`Engine`, 100 requests to a trie, nodes", full_trie, 10_000),
    ("HTTP, one more turn, messages", next_request, 20),
    ("HTTP, a stream with log-probabilities, tokens", stream, 200),
    ("HTTP, such streams at once, clients", streams, 6),
]


def seconds(case: Callable[[int, Random], Iterator[Work]], size: int, random: Random) -> float:
    with contextmanager(case)(size, random) as work:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    print("| | size | ms | ten times the size, ms | ratio |\n|---|--:|--:|--:|--:|")
    for name, case, size in ROWS:
        if re.search(options.only, name):
            rounds = [[1e3 * seconds(case, each, random) for each in (size, 10 * size)] for _ in range(ROUNDS)]
            small, large = map(median, zip(*rounds, strict=True))
            print(f"| {name} | {size:,} | {small:,.1f} | {large:,.1f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
