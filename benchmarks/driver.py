"""Plays a workload on an `Engine` as a busy server would meet it, and measures throughput and latency.

Agents never pause, and are spread evenly over the turns of a conversation. Each conversation is cut into *stretches*,
which different agents play at the same time. So every turn is timed once, in a fraction of a conversation's time.
"""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count

import numpy as np

import akvjax as akv
from akvjax.serving.request import Completion
from benchmarks.report import Figures
from benchmarks.workload import Call, Calls, Mode, Workload


@dataclass
class _Turn:
    begun: float
    seconds: float | None = None
    computed: int = 0
    summaries: int = 0


class _Agent:
    """Has one conversation after another, from the turn numbered `first`. That turn only leads in to the timed ones."""

    def __init__(self, engine: akv.Engine, calls: Calls, first: int) -> None:
        self._engine, self._calls, self.call = engine, calls, next(calls)
        self.turns: list[_Turn] = []
        self.output = 0
        random = np.random.default_rng(first)
        # A summary from before the start was never generated, so random tokens take its place.
        while first or not self.call.useful:
            first -= self.call.useful
            self.call = calls.send(random.integers(engine.config.vocab_size, size=self.call.max_tokens).tolist())

    def submit(self, call: Call) -> Future[Completion]:
        if not self.turns or self.turns[-1].seconds is not None:
            self.turns.append(_Turn(time.perf_counter()))
        self.call = call
        return self._engine.submit(call.history, _greedy(call.max_tokens), self._count if call.useful else None)

    def go_on(self, completion: Completion) -> Future[Completion]:
        turn = self.turns[-1]
        turn.computed += completion.usage.computed_tokens
        if self.call.useful:
            turn.seconds = time.perf_counter() - turn.begun
        else:
            turn.summaries += 1
        return self.submit(self._calls.send(completion.token_ids))

    def _count(self, _: object) -> None:
        self.output += 1


def require_even(workload: Workload, concurrency: int, stretches: int) -> None:
    if stretches < 1 or concurrency < 1 or workload.turns % stretches or concurrency % stretches:
        raise ValueError(
            f"{workload.turns} turns and {concurrency} agents cannot both be shared among {stretches} stretches. "
            "Choose a number of stretches that divides both."
        )


def play(workload: Workload, mode: Mode, concurrency: int, stretches: int, engine: akv.Engine) -> Figures:
    """Time `concurrency / stretches` whole conversations, from an empty cache.

    An agent that has played its stretch goes on until all have, so that the load is even to the end. Throughput counts
    all that was made in that time. The other figures are over the stretches alone, which are the same in every mode.
    """
    require_even(workload, concurrency, stretches)
    scripts, quota = concurrency // stretches, workload.turns // stretches

    def calls(number: int) -> Calls:
        for lap in count():
            yield from mode(workload, workload.conversation(engine.config.vocab_size, number % scripts, number, lap))

    engine.flush()
    agents = [_Agent(engine, calls(number), number * workload.turns // concurrency) for number in range(concurrency)]
    replies = engine.generate([agent.call.history for agent in agents], _greedy(1))
    # Each is a different way through its reply when the clock starts, or all would send their prompts at once.
    left = 1 + np.random.default_rng(workload.seed).permutation(concurrency) * workload.reply // concurrency
    begun = time.perf_counter()
    # The reply is continued. The same prompt again would compute its last token, which reads what was dropped after it.
    futures = [
        agent.submit(Call(agent.call.history.append(reply.token_ids), tokens))
        for agent, reply, tokens in zip(agents, replies, left.tolist(), strict=True)
    ]
    try:
        while any(len(agent.turns) <= 1 + quota for agent in agents):
            engine.step()
            for number, future in enumerate(futures):
                if future.done():
                    futures[number] = agents[number].go_on(future.result())
        elapsed, output = time.perf_counter() - begun, sum(agent.output for agent in agents)
    finally:
        for future in futures:
            future.cancel()
    while engine.step():
        pass

    turns = [turn for agent in agents for turn in agent.turns[1 : 1 + quota]]
    # Each is the latency of an actual turn: one between a plain turn's and a summary's would describe neither.
    p50, p95, p99 = np.percentile([turn.seconds for turn in turns], [50, 95, 99], method="inverted_cdf").tolist()
    return {
        "output tokens/s": output / elapsed,
        "P50 s": p50,
        "P95 s": p95,
        "P99 s": p99,
        "turns": len(turns),
        "tokens computed": sum(turn.computed for turn in turns),
        "summaries": sum(turn.summaries for turn in turns),
        "timed s": elapsed,
    }


def _greedy(tokens: int) -> akv.Sampling:
    return akv.Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
