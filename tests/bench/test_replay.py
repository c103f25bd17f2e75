"""The requests that each mode makes, and what the driver measures of them."""

import os
import threading
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import akvjax as akv
from akvjax.bench import Workload, driver, local, measure
from akvjax.bench.driver import Answer
from akvjax.bench.modes import MODES, turns
from benchmarks.replay import history_of
from tests import tiny

SMALL = Workload(system=9, task=5, message=24, result=12, reply=3, summary_at=260, summary=4, turns=8, keep=3)
words_as_tokens = partial(history_of, tiny.VOCAB)


def turns_of(mode, number=0):
    return list(turns(SMALL, SMALL.conversation(number), mode, "salt"))


def test_a_conversation_depends_on_its_seed_and_number_alone():
    first, again, second = (SMALL.conversation(number).messages for number in (0, 0, 1))
    other = replace(SMALL, seed=1).conversation(0).messages
    assert first == again and first[0] == second[0] != other[0] and second[1:] != first[1:] != other[1:]
    sizes = [len(m["content"].split()) for m in Workload(turns=2000).conversation(0).messages if m["role"] == "tool"]
    assert np.mean(sizes) == pytest.approx(160, rel=0.05)


def test_all_conversations_are_as_long_as_one_another():
    """So that none passes the positions that the default shape is for, and no concurrency has easier work."""
    lengths = [sum(len(m["content"].split()) for m in Workload().conversation(n).messages) for n in range(64)]
    assert lengths == pytest.approx([150 + 40 + 36 * (10 + 160) + 30] * 64, abs=25)


def test_drop_hides_what_trim_empties():
    for results, ([full], [drop], [trim]) in enumerate(zip(*map(turns_of, ("full", "drop", "trim")), strict=True)):
        stale = [at for at, message in enumerate(full.messages) if message["role"] == "tool"][: -SMALL.keep]
        assert len(stale) == max(0, results - SMALL.keep) and drop.messages == full.messages
        assert [at for operation in drop.cache for at in operation["drop"]] == stale
        assert trim.messages == [m | {"content": ""} if at in stale else m for at, m in enumerate(full.messages)]
        assert words_as_tokens(drop).next_position == words_as_tokens(drop).active_tokens


def test_a_summary_is_asked_for_after_the_same_prompt_and_replaces_the_middle():
    calls, full = turns_of("summary"), turns_of("full")
    at = next(number for number, turn in enumerate(calls) if len(turn) > 1)
    (asking, after), (whole,) = calls[at], full[at]
    assert calls[:at] == full[:at] and asking.max_tokens == SMALL.summary
    assert asking.messages[:-1] == whole.messages[: len(asking.messages) - 1]
    assert after.messages[0] == whole.messages[0] and after.messages[-1] == whole.messages[-1]
    assert len(after.messages) < len(whole.messages)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_computes_only_what_follows_its_longest_prefix(mode, engine, monkeypatch):
    """Two agents share a conversation's turns. The system prompt is cached before either starts."""
    sent, salts = {}, map("salt{}".format, range(9))
    monkeypatch.setattr(
        driver, "_salt", salts.__next__
    )  # random ones now and then share an id in so small a vocabulary

    def noting(call):
        sent.setdefault(threading.get_ident(), []).append(history := words_as_tokens(call))
        return history

    with local.asking(engine, noting) as ask:
        run = driver.play(ask, SMALL, mode, concurrency=2, stretches=2)
    tokens = [words_as_tokens(call).tokens.tolist() for turn in turns_of(mode) for call in turn]
    earlier = [[tokens[0][: 2 + SMALL.system], *tokens[:at]] for at in range(len(tokens))]
    shared = [
        max(len(os.path.commonprefix([one, own])) for one in ones) for own, ones in zip(tokens, earlier, strict=True)
    ]
    assert (run.turns, run.output_tokens, run.summaries) == (9, 27, len(tokens) - 9)
    assert run.computed_tokens == sum(map(len, tokens)) - sum(shared)
    assert len(sent) == 2


def test_a_summary_takes_time_but_is_not_output(monkeypatch):
    """On a clock by which a request waits a second, and then gets a token every two."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def ask(call, _):
        first, now[0] = now[0] + 1, now[0] + 2 * call.max_tokens
        return Answer(first, call.max_tokens, 10)

    run = driver.play(ask, SMALL, "summary", 1)
    assert run.summaries and run.seconds == 9 * 6 + run.summaries * 8
    assert run.output_tokens_per_second == 27 / run.seconds and run.computed_tokens == 10 * (9 + run.summaries)
    assert (run.p50_latency, run.p95_latency, run.p50_first_token, run.p95_first_token) == (6, 14, 1, 9)


def test_one_agents_failure_ends_the_run():
    def ask(call, over):
        if len(call.messages) > 4 and lock.acquire(blocking=False):
            raise akv.InputError("refused")
        return Answer(0, 1, None)

    lock = threading.Lock()
    with pytest.raises(akv.InputError, match="refused"):
        driver.play(ask, SMALL, "full", 4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 4, "stretches": 3}, "Give a divisor"),
        ({"concurrency": 0}, "concurrency"),
        ({"concurrency": []}, "nothing to run"),
        ({"stretches": 9, "concurrency": 9}, "stretches"),
        ({"modes": ["dorp"]}, "no mode 'dorp'"),
        ({}, "is no URL"),
    ],
)
def test_a_sweep_that_cannot_be_run_is_refused_first(options, message):
    with pytest.raises(akv.InputError, match=message):
        measure("nowhere", SMALL, **options)
