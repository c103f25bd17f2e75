"""The engine's answers equal `replay`'s, whatever is cached."""

from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest

import akvjax as akv
from akvjax import History, Sampling
from tests.oracles import history_of, random_steps
from tests.tiny import VOCAB, assert_continues, fresh, lend, rolling


def greedy(count):
    return Sampling(max_tokens=count, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def small_engine(model):
    return akv.Engine(model, max_total_tokens=192, max_running_requests=4, chunked_prefill_size=32)


@pytest.fixture(params=[False, True], ids=["in turn", "planning ahead"])
def plans_ahead(request):
    return request.param


@pytest.fixture
def engine(engine, plans_ahead, monkeypatch):
    monkeypatch.setattr(engine, "_plans_ahead", plans_ahead)
    yield engine
    while engine.step():
        pass


@pytest.fixture
def tight(small_engine, plans_ahead, monkeypatch):
    monkeypatch.setattr(small_engine, "_plans_ahead", plans_ahead)
    yield from lend(small_engine)


def run_checked(engine, histories, count):
    futures = [engine.submit(history, greedy(count)) for history in histories]
    while engine.step():
        engine.check()
    return [future.result(timeout=0) for future in futures]


@pytest.mark.parametrize("seed", range(5))
def test_random_histories_equal_replay_cold_and_warm(model, engine, seed):
    steps = random_steps(np.random.default_rng(seed), 120)
    whole = history_of(steps)
    cold, warm = engine.generate(whole, greedy(5)), engine.generate(whole, greedy(5))
    assert (cold.usage.computed_tokens, warm.usage.computed_tokens) == (120, 1)
    engine.flush()
    for stop in range(1, len(steps)):  # each prefix, those that end in an operation too
        engine.generate(history_of(steps[:stop]), greedy(2))
    for completion in (cold, warm, engine.generate(whole, greedy(5))):
        assert_continues(model, whole, completion)


@pytest.mark.parametrize("seed", range(4))
def test_branching_histories_equal_replay_under_eviction_and_preemption(model, tight, seed):
    random = np.random.default_rng(seed)
    trunks = [random_steps(random, 110, longest=20) for _ in range(3)]
    preemptions, restored = tight.stats.totals.preemptions, 0
    for _ in range(12):
        histories = []
        for trunk in random.choice(3, 4):
            history = history_of(trunks[trunk][: random.integers(1, len(trunks[trunk]) + 1)])
            histories.append(
                history.drop(random.integers(0, len(history), random.integers(0, 2))).append(fresh(seed, trunk))
            )
        for history, completion in zip(histories, run_checked(tight, histories, 40), strict=True):
            assert sum(completion.usage) == len(history)
            assert_continues(model, history, completion)
            restored += 1 < completion.usage.computed_tokens < len(history)
    assert restored
    assert tight.stats.totals.preemptions > preemptions


@pytest.mark.parametrize("seed", range(10))
def test_any_pages_can_be_lost(model, engine, seed):
    random = np.random.default_rng(seed)
    history = history_of(random_steps(random, 150, longest=30))
    engine.generate(history, greedy(1))
    epochs = engine._scheduler.cache.pages._epochs
    epochs += random.random(len(epochs)) < 0.3  # what handing those pages to another writer does
    assert_continues(model, history, engine.generate(history, greedy(4)))
    assert engine.generate(history, greedy(4)).usage.computed_tokens == 1


def test_append_then_drop_is_never_served_for_drop_then_append(model, engine):
    start, middle, end = History().append(fresh(0, 40)), fresh(1, 10), fresh(2, 3)
    saw, did_not = start.append(middle).drop(range(5, 35)).append(end), start.drop(range(5, 35)).append(middle + end)
    first, second = engine.generate(saw, greedy(3)), engine.generate(did_not, greedy(3))
    assert second.usage.computed_tokens == 13
    assert abs(first.logprobs[0] - second.logprobs[0]) > 1e-3
    for history in (saw, did_not, saw.repos(), start.append(middle).drop(range(5, 35)).repos().append(end)):
        assert_continues(model, history, engine.generate(history, greedy(3)))


def test_the_usage_counts(engine):
    def counts(history, count=1):
        completion = engine.generate(history, greedy(count))
        usage = completion.usage
        return completion, (usage.cached_tokens, usage.repos_tokens, usage.drop_skipped_tokens, usage.computed_tokens)

    four = History().append(fresh(0, 440))
    prompt = four.append(fresh(1, 200)).drop(range(120, 420)).repos().append([5, 6, 7])
    assert counts(prompt)[1] == (0, 0, 0, 643)
    engine.flush()
    counts(four)
    assert counts(prompt)[1] == (420, 20, 0, 203)
    reply, again = counts(prompt, 18)
    assert again == (342, 0, 300, 1)
    assert counts(prompt.append(reply.token_ids[:17] + fresh(2, 53)))[1] == (360, 0, 300, 53)


def test_requests_in_one_step_share_their_prefix(model, engine):
    histories = [History().append(fresh(0, 50) + [token] * 5) for token in range(3)]
    completions = engine.generate(histories, greedy(3))
    assert [completion.usage.computed_tokens for completion in completions] == [55, 5, 5]
    for history, completion in zip(histories, completions, strict=True):
        assert_continues(model, history, completion)


def test_a_rolling_drop_outgrows_the_pool_and_the_position_limit(model, tight):
    for turn, history in enumerate(rolling(1, 60)):
        warm = tight.generate(history, greedy(1))
        assert warm.usage.computed_tokens <= (20 if turn else 30)
    assert len(history) > model.config.max_positions > tight.max_total_tokens
    tight.flush()
    (cold,) = run_checked(tight, [history], 1)
    assert cold.usage.computed_tokens == len(history)
    for completion in (warm, cold):
        assert_continues(model, history, completion)


def test_dropped_spans_are_evicted_before_an_idle_conversation(tight):
    idle = History().append(fresh(9, 30))
    tight.generate(idle, greedy(1))
    for history in rolling(1, 30, size=16):
        tight.generate(history, greedy(1))
    assert tight.generate(idle, greedy(1)).usage.computed_tokens == 1


def test_the_least_recently_used_conversation_is_evicted_first(tight):
    first, second, third = (History().append(fresh(seed, 79)) for seed in range(3))
    for history in (first, second, first, third):
        tight.generate(history, greedy(1))
    assert tight.generate(first, greedy(1)).usage.computed_tokens == 1
    assert tight.generate(second, greedy(1)).usage.computed_tokens > 1


@pytest.mark.parametrize(("turns", "count"), [(11, 150), (30, 5)])
def test_a_match_too_scattered_for_the_pool_starts_cold(model, tight, turns, count):
    history = History()
    for turn in range(turns):  # each turn starts a page of its own
        history = history.append(fresh(turn, 3))
        tight.generate(history, greedy(1))
    assert_continues(model, history, run_checked(tight, [history], count)[0])


def test_what_cannot_fit_is_refused_at_once_and_the_rest_is_served(tight):
    full = History().append(fresh(0, 190))
    assert len(tight.generate(full, greedy(3)).tokens) == len(tight.generate(full, greedy(None)).tokens) == 3
    with pytest.raises(akv.InputError, match=r"needs 208 cache slots.*pool has 192"):
        tight.submit(full, greedy(4))
    with pytest.raises(akv.InputError, match="needs 208 cache slots"):
        tight.submit(full.append([1] * 3).drop(range(100)))


def test_the_limit_is_on_positions(engine):
    long = History().append(fresh(0, 1020))
    assert engine.generate(long, greedy(None)).finish_reason == "length"
    for history, count in ((long, 5), (long.drop(range(500)), 5), (long.append([1] * 5).drop(range(500)).repos(), 1)):
        with pytest.raises(akv.InputError, match="1025 positions") as refusal:
            engine.submit(history, greedy(count))
        assert refusal.value.code == "context_length_exceeded"
    assert len(engine.generate(long.drop(range(500)).repos(), greedy(5)).tokens) == 5


@pytest.mark.parametrize("steps", [0, 1, 5], ids=["queued", "in prefill", "in decode"])
def test_a_cancelled_request_gives_its_pages_back(model, engine, steps):
    history = History().append(fresh(0, 300))
    future = engine.submit(history, greedy(50))
    for _ in range(steps):
        engine.step()
    assert future.cancel()
    engine.step()
    assert not engine.step()
    assert wait([future], timeout=0).done
    assert engine.pinned_tokens == 0
    assert_continues(model, history, engine.generate(history, greedy(2)))


class Rising:
    """Each token must be a little above the one before, so a mask that came a step late would show."""

    last = 60

    @property
    def allowed(self):
        assert self.last < 150, "The reply is complete."
        return np.isin(np.arange(VOCAB), range(self.last + 1, self.last + 20))

    def accept(self, token_id):
        assert self.allowed[token_id]
        self.last = token_id
        return token_id >= 150


def test_a_constrained_request_is_computed_ahead_too(roomy_engine, monkeypatch):
    steps, forward = [], roomy_engine._runner.forward
    monkeypatch.setattr(roomy_engine, "_plans_ahead", True)
    monkeypatch.setattr(roomy_engine._runner, "forward", lambda step: steps.append(step.token_ids) or forward(step))
    (reply,) = roomy_engine.wait([roomy_engine.submit(History().append([3, 4]), greedy(99), constraint=Rising())])
    while roomy_engine.step():
        pass
    # ~0 stands for the token that the step before is choosing.
    assert reply.finish_reason == "stop" and steps[1:] == [[~0]] * len(reply.tokens)


def test_planning_ahead_changes_no_answer(roomy_engine, monkeypatch):
    def answers(plans_ahead):
        roomy_engine.flush()
        monkeypatch.setattr(roomy_engine, "_plans_ahead", plans_ahead)
        random, futures = np.random.default_rng(0), []
        for seed in range(40):  # they arrive while others run, and end by length, a stop token, a callback or a grammar
            options = {"max_tokens": int(random.integers(1, 30)), "stop_token_ids": range(seed, seed + 12)}
            options |= {"seed": seed, "frequency_penalty": 2 * (seed % 3 == 0), "temperature": 0.5}
            history = History().append(fresh(seed % 7, int(random.integers(1, 200))))
            constraint = Rising() if seed % 4 == 1 else None
            futures.append(roomy_engine.submit(history, Sampling(**options), lambda token: token.id > 290, constraint))
            for _ in range(random.integers(0, 4)):
                roomy_engine.step()
                roomy_engine.check()
            if seed % 5 == 4:  # the next turn of a conversation that has just ended
                (reply,) = roomy_engine.wait(futures[-1:])
                futures.append(roomy_engine.submit(history.append([*reply.token_ids, 5, 6]), greedy(3)))
        while roomy_engine.step():
            pass
        return [future.result(timeout=0) for future in futures]

    steps, run = [], roomy_engine._runner.forward
    monkeypatch.setattr(
        roomy_engine._runner, "forward", lambda step: steps.append(min(step.token_ids) < 0) or run(step)
    )
    for ahead, in_turn in zip(answers(True), answers(False), strict=True):
        assert (ahead.token_ids, ahead.finish_reason) == (in_turn.token_ids, in_turn.finish_reason)
        np.testing.assert_allclose(ahead.logprobs, in_turn.logprobs, atol=1e-4)
    assert sum(steps) > 50


def test_an_interrupted_step_leaves_no_unwritten_entry_behind(model, engine, monkeypatch):
    def interrupt(step):
        raise KeyboardInterrupt

    history = History().append(fresh(77, 60))
    future = engine.submit(history)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._runner, "forward", interrupt)
        engine.step()
    assert "KeyboardInterrupt" in str(future.exception(timeout=0))
    assert_continues(model, history, engine.generate(history, greedy(2)))


@pytest.mark.parametrize(
    "fails",
    [
        lambda sequence: True,
        lambda sequence: sequence.tokens_placed >= 5,
        lambda sequence: sequence.next_index > len(sequence._tokens),
    ],
    ids=["at once", "later", "when decoding"],
)
def test_only_the_requests_that_fail_steps_get_their_error(model, tight, monkeypatch, fails):
    def forward(step):
        if any(sequence.request.seed == 13 and fails(sequence) for sequence, _ in step.sampled):
            raise MemoryError
        return real(step)

    real, seeds = tight._runner.forward, [13, 1, 2, 3, 4, 13, 13, *range(20, 26), 13]
    monkeypatch.setattr(tight._runner, "forward", forward)
    histories = [History().append(fresh(seed, 10)) for seed in seeds]
    futures = [tight.submit(one, replace(greedy(9), seed=seed)) for one, seed in zip(histories, seeds, strict=True)]
    while tight.step():
        tight.check()
    assert [isinstance(future.exception(0), MemoryError) for future in futures] == [seed == 13 for seed in seeds]
    assert_continues(model, histories[-2], futures[-2].result())


def test_steps_that_fail_by_chance_fail_no_request(tight, monkeypatch):
    def forward(step):
        if len(step.sampled) > 1 and next(chances, False):
            raise MemoryError
        return real(step)

    real, chances = tight._runner.forward, iter([True, False, True, True, False, False, True])
    monkeypatch.setattr(tight._runner, "forward", forward)
    assert all(run_checked(tight, [History().append(fresh(seed, 10)) for seed in range(12)], 9))
    assert next(chances, None) is None


def test_a_failing_callback_fails_its_own_request_alone(engine):
    history = History().append(fresh(0, 5))
    failing = engine.submit(history, greedy(5), lambda token: 1 / 0)
    assert len(engine.generate(history, greedy(5)).tokens) == 5
    assert isinstance(failing.exception(timeout=0), ZeroDivisionError)


def test_a_callback_may_submit_but_not_wait(engine):
    history, chained = History().append(fresh(0, 5)), []
    waiting = engine.submit(history, greedy(2), lambda token: engine.generate(history))
    engine.submit(history, greedy(2)).add_done_callback(lambda _: chained.append(engine.submit(history, greedy(3))))
    while engine.step():
        pass
    assert "Use submit" in str(waiting.exception(timeout=0))
    assert len(chained[0].result(timeout=0).tokens) == 3


def test_a_flush_empties_the_trie(engine):
    engine.generate([history_of(random_steps(np.random.default_rng(seed), 50)) for seed in range(20)], greedy(3))
    engine.flush()
    assert not engine._scheduler.cache.root.children


def test_nothing_compiles_after_start_up(engine, compilations, plans_ahead):
    random = np.random.default_rng(0)
    options = [{}, {"temperature": 0}, {"top_p": 0.5}, {"top_k": 3, "seed": 2**70}, {"min_p": 0.1, "top_logprobs": 20}]
    with compilations() as compiled:
        for batch in (1, 2, 3, 9, 20):
            for option in options:
                histories = [history_of(random_steps(random, int(random.integers(1, 400)))) for _ in range(batch)]
                engine.generate(histories, Sampling(max_tokens=3, **option))
    assert not compiled
    with compilations() as compiled:  # the recorder does see a compilation
        akv.KVCache.empty(engine.config, 1234 + plans_ahead)
    assert compiled
