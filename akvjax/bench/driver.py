"""Plays a workload with a steady number of agents, and measures throughput and latency."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from akvjax.bench.modes import Call, Turn, openings, turns
from akvjax.bench.workload import Workload
from akvjax.study.trajectories import Trajectory


class Answer(NamedTuple):
    first_token_at: float
    """By `time.perf_counter`."""
    output_tokens: int
    computed_tokens: int | None
    """Of the prompt. None if the server does not say."""


Ask = Callable[[Call, threading.Event], Answer]
"""Sends a request and waits for its end, from any thread. Once the event is set, it may give up and answer anything."""


class Run(NamedTuple):
    """One mode at one concurrency. Times are in seconds, from a turn's first request, which may be for a summary."""

    mode: str
    concurrency: int
    output_tokens_per_second: float
    """Of replies. A summary's take time, but do not count."""
    p50_latency: float
    p95_latency: float
    p99_latency: float
    p50_first_token: float
    p95_first_token: float
    computed_tokens: int | None
    output_tokens: int
    turns: int
    summaries: int
    seconds: float


class _Timed(NamedTuple):
    begun: float
    ended: float
    answers: list[Answer]


def play(ask: Ask, workload: Workload, mode: str, concurrency: int, stretches: int = 1) -> Run:
    """Time each turn of `concurrency / stretches` made-up conversations once, or of all recorded ones.

    An agent never pauses, and goes on untimed until all have done their share, so the load is even to the end.
    Throughput is then the number of agents times the timed turns' tokens, over the time that agents spent on those.
    The arguments are those that `sweep.planned` accepts.
    """
    scripts, ready, over = concurrency // stretches, threading.Barrier(concurrency), threading.Event()
    timed, failures = list[list[_Timed]](), list[Exception]()

    def conversations(first: int) -> Iterator[Iterator[Turn]]:
        for number in count(first, scripts):
            yield turns(workload, workload.conversation(number), mode, _salt())

    def take(turn: Turn) -> _Timed:
        begun, answers = time.perf_counter(), [ask(call, over) for call in turn if not over.is_set()]
        return _Timed(begun, time.perf_counter(), answers)

    def lead_in(number: int, own: list[Trajectory], skipped: list[Turn]) -> None:
        """Cache the agent's system prompts, or its history so far, and wait for the others."""
        latest = [turn[-1] for turn in skipped[-1:]]
        take([call._replace(max_tokens=1) for call in latest or openings(own, _salt())])
        ready.wait()
        # Each is a different way through a reply when its share starts, or all would send their prompts at once.
        take([call._replace(max_tokens=math.ceil(call.max_tokens * (number + 1) / concurrency)) for call in latest])

    def agent(number: int) -> None:
        stretch, script = divmod(number, scripts)
        own = [*map(workload.conversation, range(script, max(scripts, len(workload.trajectories)), scripts))]
        start, stop = (sum(len(each.replies) for each in own) * edge // stretches for edge in (stretch, stretch + 1))
        coming = chain.from_iterable(conversations(script))
        lead_in(number, own, [*islice(coming, start)])
        timed.append([take(turn) for turn in islice(coming, stop - start)])
        while len(timed) < concurrency and not over.is_set():
            take(next(coming))

    def until_one_ends(number: int) -> None:
        try:
            agent(number)
        except Exception as error:
            failures.append(error)
        finally:
            over.set()
            ready.abort()

    # Daemons, so that an interrupt need not wait for a server.
    threads = [threading.Thread(target=until_one_ends, args=(number,), daemon=True) for number in range(concurrency)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        over.set()
        ready.abort()
    if failures:
        raise failures[0]
    return _measured(mode, timed)


def _salt() -> str:
    return str(secrets.randbelow(9 * 10**7) + 10**7)


def _measured(mode: str, agents: list[list[_Timed]]) -> Run:
    def percentiles(seconds: list[float], *shares: int) -> list[float]:
        """Each is an actual turn's: a time between a plain turn's and a summary's would describe neither."""
        return np.percentile(seconds, shares, method="inverted_cdf").tolist()

    every = list(chain(*agents))
    output, spent = sum(turn.answers[-1].output_tokens for turn in every), sum(a[-1].ended - a[0].begun for a in agents)
    computed = [answer.computed_tokens for turn in every for answer in turn.answers]
    p50, p95, p99 = percentiles([turn.ended - turn.begun for turn in every], 50, 95, 99)
    first_p50, first_p95 = percentiles([turn.answers[-1].first_token_at - turn.begun for turn in every], 50, 95)
    return Run(
        mode,
        len(agents),
        len(agents) * output / spent,
        p50,
        p95,
        p99,
        first_p50,
        first_p95,
        computed_tokens=None if None in computed else sum(filter(None, computed)),
        output_tokens=output,
        turns=len(every),
        summaries=len(computed) - len(every),
        seconds=max(turn.ended for turn in every) - min(turn.begun for turn in every),
    )
