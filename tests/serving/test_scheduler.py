"""The scheduler alone, with no model run, so that many pool sizes can be tried."""

import pytest

from akvjax import History, Sampling
from akvjax.serving import invariants
from akvjax.serving.generation import Token
from akvjax.serving.request import Request
from akvjax.serving.scheduler import Limits, Scheduler
from akvjax.serving.stats import Totals
from tests.tiny import fresh, rolling

AGENTS, TURNS, SIZE, REPLY = 4, 8, 200, 20


def tokens_computed(config, pages, batches):
    scheduler, computed = Scheduler(pages, Limits(tokens=512, requests=8, tiles=64, slices=1024), Totals()), 0
    for batch in batches:
        scheduler.waiting += [Request(history, Sampling(max_tokens=REPLY), None, config, pages) for history in batch]
        while (step := scheduler.plan_step()).token_ids:
            scheduler.finish_step()
            computed += len(step.token_ids)
            for sequence, _ in step.sampled:
                sequence.request.tokens.append(Token(1, 0.0))
                if len(sequence.request.tokens) == REPLY:
                    scheduler.remove(sequence)
    return computed


@pytest.mark.parametrize("pages", range(128, 150, 3))
def test_a_pool_that_serves_turns_one_by_one_serves_them_together(model, pages):
    # These pools hold every conversation, but not if all are taking in their next turn at once.
    together = list(zip(*(rolling(agent + 1, TURNS, SIZE) for agent in range(AGENTS)), strict=True))
    one_by_one = [[history] for turn in together for history in turn]
    each_token_once = AGENTS * (len(together[-1][0]) + TURNS * (REPLY - 1))
    assert tokens_computed(model.config, pages, one_by_one) == each_token_once
    assert tokens_computed(model.config, pages, together) == each_token_once


def last_steps(config, pages, arrivals, steps=400):
    """The step in which each request ends. `arrivals(step)` gives the histories that come just before it."""
    scheduler, requests, ended = Scheduler(pages, Limits(32, 4, 8, 1024), Totals()), [], {}
    for number in range(steps):
        come = [Request(history, Sampling(max_tokens=3), None, config, pages) for history in arrivals(number)]
        scheduler.waiting += come
        requests += come
        step = scheduler.plan_step()
        scheduler.finish_step()
        invariants.check(scheduler)
        for sequence, _ in step.sampled:
            sequence.request.tokens.append(Token(1, 0.0))
            if len(sequence.request.tokens) == 3:
                scheduler.remove(sequence)
                ended[sequence.request] = number
    return [ended.get(request) for request in requests], scheduler.totals


def prompt(seed, length):
    return History().append([seed]).append(fresh(seed, length - 1))


def test_short_requests_go_past_long_prefills_which_lose_little_by_it(model):
    come = {0: [prompt(0, 960), prompt(1, 960)], 2: [prompt(2, 12)], 10: [prompt(3, 40)]}
    (first, second, short, middling), totals = last_steps(model.config, 200, lambda step: come.get(step, []))
    assert short <= 2 + 3 and middling <= 10 + 5 and totals.preemptions == 0
    assert first <= 960 // 32 + 4 and second <= 2 * 960 // 32 + 5


def test_choices_of_a_long_prompt_still_share_its_prefill(model):
    ends, totals = last_steps(model.config, 200, lambda step: [prompt(0, 960)] * 4 * (step == 0))
    assert all(ends) and totals.tokens["computed"] == 960 + 3


@pytest.mark.parametrize("pages", [61, 70, 200])
def test_no_flood_of_short_requests_starves_a_long_one(model, pages):
    def arrivals(step):
        return [prompt(number, 960) for number in range(2) if step == 1] + [prompt(2 + step, 10)] * (step < 250)

    ends, totals = last_steps(model.config, pages, arrivals)
    assert max(ends[1:3]) < 4 * 960 // 32 + 15 and all(ends)
    assert totals.tokens["computed"] < 1.05 * (2 * 960 + 250 * 10)
