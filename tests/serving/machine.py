"""A state machine that drives the real scheduler, trie and pool, and holds each answer to the functional library's."""

import os
from collections import Counter
from copy import copy
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import akvjax as akv
from akvjax.serving.stats import Totals
from tests.oracles import history_of
from tests.tiny import fresh

LONGEST, CAPACITY = 120, 320  # a reply may fill the largest pool after a prompt that was all dropped
TOLERANCE = 1e-4  # float32 sums in another order differ by 1e-6 here, and a shift that is off by one by 1e-3
# A token depends on its index and on one of these, so the same tokens often meet different operations.
TEXTS = [fresh(seed, LONGEST) for seed in range(3)]

numbers, texts, sizes = st.integers(0, 10**4), st.integers(0, len(TEXTS) - 1), st.integers(1, 40)
with_repos = st.sampled_from([[False], [True], [False, True], [True, False]])
replies = st.sampled_from([1, 2, 5, 20, 40, None])  # None takes all the room that the pool has


class Talk(NamedTuple):
    salt: str
    steps: tuple

    @property
    def tokens(self):
        return [token for name, argument in self.steps if name == "append" for token in argument]

    def then(self, name, argument=None):
        return self._replace(steps=(*self.steps, (name, argument)))

    def saying(self, text, size):
        start = len(self.tokens)
        return self.then("append", TEXTS[text][start : start + size])


@jax.jit
def _token_by_token(model, tokens, early, moves, late, length):
    """With `append`, `drop` and `repos`, which share no planning with the engine. A token's slot is its index."""

    def one(index, carry):
        cache, rows = carry
        cache = jax.lax.cond(moves[index], akv.repos, lambda same: same, akv.drop(cache, early[index]))
        cache, logits = akv.append(model, akv.drop(cache, late[index]), tokens[index][None])
        return cache, rows.at[index].set(jax.nn.log_softmax(logits[0]))

    rows = np.zeros((CAPACITY, model.config.vocab_size), np.float32)
    return jax.lax.fori_loop(0, length, one, (akv.KVCache.empty(model.config, CAPACITY), rows))[1]


def expected_logprobs(model, talk):
    """After each token. Before one, `early` is dropped, then a repos may fire, and then `late` is dropped."""
    tokens, moves, at = np.zeros(CAPACITY, np.int32), np.zeros(CAPACITY, bool), 0
    early, late = np.zeros((2, CAPACITY, CAPACITY), bool)
    for name, argument in talk.steps:
        if name == "append":
            tokens[at : at + len(argument)], at = argument, at + len(argument)
        elif name == "drop":
            late[at, list(argument)] = True
        else:
            early[at], moves[at] = early[at] | late[at], True
    return np.asarray(_token_by_token(model, tokens, early, moves, late, at))[:at]


class Machine(RuleBasedStateMachine):
    """`seen` counts what it has been through, over all runs."""

    def __init__(self, model, engine, seen: Counter):
        super().__init__()
        self.model, self.engine, self.seen = model, copy(engine), seen
        self.talks, self.pending, self.sent, self.planted = [], {}, [], 0

    @initialize(
        pages=st.integers(2, 9), tokens=st.sampled_from([5, 16, 32]), requests=st.integers(1, 4), ahead=st.booleans()
    )
    def start(self, pages, tokens, requests, ahead):
        """A smaller engine on the same compiled step. Planning ahead needs pages to spare."""
        engine = self.engine
        engine._pages, engine._plans_ahead, engine._totals = pages + 3 * ahead, ahead, Totals()
        engine._limits, engine._inbox = replace(engine._limits, tokens=tokens, requests=requests), copy(engine._inbox)
        engine._clear()
        self.talks = [Talk("", ()).saying(0, 20)]

    @rule(salt=st.sampled_from(["", "", "other"]), text=texts, size=sizes, reply=replies)
    def submit(self, salt, text, size, reply):
        self.send(Talk(salt, ()).saying(text, size), reply)

    @rule(which=numbers, text=texts, size=st.integers(0, 40), reply=replies)
    def go_on(self, which, text, size, reply):
        self.send(self.talk(which).saying(text, size), reply)

    @rule(which=numbers, cut=numbers, text=texts, size=sizes, reply=replies)
    def branch(self, which, cut, text, size, reply):
        talk = self.talk(which)
        self.send(talk._replace(steps=talk.steps[: cut % len(talk.steps)]).saying(text, size), reply)

    @rule(which=numbers, left_out=numbers, reply=replies)
    def take_back_an_operation(self, which, left_out, reply):
        talk = self.talk(which)
        places = [at for at, (name, _) in enumerate(talk.steps) if name != "append"] or [len(talk.steps)]
        at = places[left_out % len(places)]
        self.send(talk._replace(steps=talk.steps[:at] + talk.steps[at + 1 :]), reply)

    @rule(which=numbers, start=numbers, size=sizes, moves=with_repos, more=st.integers(0, 30), reply=replies)
    def drop(self, which, start, size, moves, more, reply):
        talk = self.talk(which)
        start %= len(talk.tokens)
        talk = talk.then("drop", range(start, min(start + size, len(talk.tokens))))
        for move in moves:
            self.send((talk.then("repos") if move else talk).saying(0, more), reply)

    @rule(which=numbers, more=st.integers(0, 30), reply=replies)
    def repos(self, which, more, reply):
        self.send(self.talk(which).then("repos").saying(0, more), reply)

    @rule(size=st.integers(3, 20), text=texts, reply=replies)
    def roll(self, size, text, reply):
        """Longer than the pool, so that it is restored in chunks."""
        talk = Talk("", ()).saying(text, size)
        for start in range(0, LONGEST - 2 * size, size):
            talk = talk.saying(text, size).then("drop", range(max(start, 1), start + size)).then("repos")
        self.send(talk, reply)

    @rule(count=st.integers(1, 12))
    def step(self, count):
        self.run(count)

    @precondition(lambda self: self.pending)
    @rule(which=numbers)
    def cancel(self, which):
        future = list(self.pending)[which % len(self.pending)]
        del self.pending[future]
        assert future.cancel()
        self.seen["cancelled"] += 1
        self.run()

    @rule(count=st.integers(1, 6))
    def evict(self, count):
        cache = self.engine._scheduler.cache
        cache.pages.unpin([cache.take_page()[0] for _ in range(min(count, cache.pages.unpinned))])
        self.run()

    @precondition(lambda self: self.engine._scheduler.running and not self.engine._under_way)
    @rule()
    def preempt(self):
        self.engine._scheduler._preempt()
        self.run()

    @precondition(lambda self: self.pending and not any(it.probation for it in self.engine._scheduler.requests))
    @rule()
    def fail_a_step(self):
        def once(step):
            patch.stop()
            self.planted += 1
            raise MemoryError

        (patch := mock.patch.object(self.engine._runner, "forward", once)).start()
        self.run()
        patch.stop()

    @invariant()
    def tally(self):
        """The engine's own invariants are checked in `run`, after each of its steps."""
        self.seen["steps"] += 1

    def teardown(self):
        """Everything ends, however tight the pool, and leaves nothing behind."""
        if not self.talks:
            return
        engine, allowed = self.engine, 300 * (len(self.pending) + 1)
        while self.pending or engine._under_way or engine._scheduler.requests:
            assert (allowed := allowed - 1), "a request is stuck"
            self.run()
        engine.flush()
        engine.check()
        assert engine.stats.free_tokens == engine.max_total_tokens and not engine.trie.nodes
        totals = engine.stats.totals
        self.seen.update(totals.evicted_pages, restores=totals.restores, preemptions=totals.preemptions)

    def talk(self, which):
        return self.talks[~(which % min(len(self.talks), 6))]

    def send(self, talk, reply):
        sampling = akv.Sampling(reply, seed=len(self.sent), ignore_eos=True, top_logprobs=1)
        try:
            future = self.engine.submit(history_of(talk.steps), sampling, cache_salt=talk.salt)
        except akv.InputError as refusal:
            assert refusal.code == "context_length_exceeded"
        else:
            self.pending[future] = talk
            self.talks.append(talk)
            self.sent.append(talk)
        self.run()

    def run(self, steps=1):
        for _ in range(steps):
            self.engine.step()
            self.engine.check()
            assert self.engine.stats.totals.failed_steps == self.planted
            running = self.engine._scheduler.running
            self.seen["shared steps"] += any(sequence.prefilling for sequence in running[:-1])
        for future in [future for future in self.pending if future.done()]:
            self.verify(self.pending.pop(future), future.result())

    def verify(self, talk, completion):
        ids, length = completion.token_ids, len(talk.tokens)
        whole = talk.then("append", ids)
        expected = expected_logprobs(self.model, whole)[length - 1 : -1]
        np.testing.assert_allclose(completion.logprobs, expected[np.arange(len(ids)), ids], atol=TOLERANCE, rtol=0)
        likeliest = [token.top[0][1] for token in completion.tokens]
        np.testing.assert_allclose(likeliest, expected.max(-1), atol=TOLERANCE, rtol=0)
        assert sum(completion.usage) == length
        others = [other.tokens for other in self.sent if other.salt == talk.salt and other is not talk]
        if not any(os.path.commonprefix([talk.tokens, other]) for other in others):
            assert completion.usage.computed_tokens == length, "entries came from another salt"
        self.seen.update(answers=1, warm=completion.usage.computed_tokens < length, moved=completion.usage.repos_tokens)
        if len(whole.tokens) < LONGEST:
            self.talks.append(whole)
