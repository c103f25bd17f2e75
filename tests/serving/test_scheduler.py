"""The scheduler alone, with no model run, so that many pool sizes can be tried."""

import pytest

from akvjax import Sampling
from akvjax.serving.request import Token
from akvjax.serving.scheduler import Limits, Scheduler
from akvjax.serving.sequence import Request
from akvjax.serving.stats import Totals
from tests.tiny import rolling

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
