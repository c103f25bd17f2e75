"""`Search`: a proposer that needs no model."""

import math
import random
from bisect import bisect_right
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from akvjax.agent import parts
from akvjax.agent.parts import KeepReads
from akvjax.agent.policy import CachePolicy
from akvjax.chat.messages import Json
from akvjax.study.judges import Judge
from akvjax.study.progress import Progress

_EACH_TURN, _OTHER_TRIGGERS = parts.EveryTurns(1), (parts.EachResult(), parts.EveryTurns(2))
_REPOSITIONS = parts.PositionAbove(), parts.PositionAbove(0), parts.Never()
_SCALES = (2 ** np.arange(-12, 12, 1 / 16)).tolist()
_LEAST_LOSS = 1e-3  # so that a loss of nothing has a logarithm


class Search:
    """Changes one thing about the most promising `KeepReads` policy so far, and scales it to the baseline's loss.

    Cost falls about linearly with the logarithm of the loss. That line, fitted to the trials, says what any of them
    would cost at the baseline's loss: which is most promising, and what cost to aim for next.
    """

    def __init__(self, seed: int = 0) -> None:
        self._draw, self._turns = random.Random(seed), count()

    def __call__(self, progress: Progress) -> Json:
        scores, promise = progress.scores, _promise(progress)
        ours = [policy for policy in scores if isinstance(policy.selector, KeepReads)]
        parent = min(ours, key=promise.__getitem__, default=progress.judge.fit(CachePolicy(selector=KeepReads(1000))))
        target = promise.get(parent, progress.baseline.cost)
        # A parent that promises to beat the best is tried again as it is, but nearer to the baseline's loss.
        unchanged = not ours or (target < 0.998 * scores[progress.best].cost and self._draw.random() < 0.4)
        excess = _excess(scores[parent].loss, progress) if ours else 0.0
        for attempt in range(40):
            child = parent if unchanged and not attempt else self._changed(parent)
            child = self._scaled(child, target, excess, progress.judge)
            if _is_new(child, progress) and (progress.judge.cost(child) or 0) <= target:
                break
        return child.to_json()

    def _changed(self, policy: CachePolicy) -> CachePolicy:
        """The kinds of change take turns, since a search has few rounds."""
        draw, selector = self._draw, _selector(policy)
        # For the same reads, dropping the assistant's messages loses more, so their allowance starts larger.
        balance = (selector.assistant or 8 * (selector.results or 1)) * 2 ** draw.choice([-2, -1, 1, 2])
        weighed = {"selector": replace(selector, assistant=round(balance))}
        changes: list[dict[str, Any]] = [
            weighed,
            {"trigger": draw.choice(_OTHER_TRIGGERS) if policy.trigger == _EACH_TURN else _EACH_TURN},
            {"selector": replace(selector, repeats=not selector.repeats)},
            weighed,
            {"reposition": draw.choice([part for part in _REPOSITIONS if part != policy.reposition])},
            {"selector": replace(selector, keep=selector.keep + draw.choice([-1, 1]) if selector.keep > 1 else 2)},
            {"selector": replace(selector, assistant=None)},
        ]
        return replace(policy, **changes[next(self._turns) % len(changes)])

    def _scaled(self, policy: CachePolicy, target: float, excess: float, judge: Judge) -> CachePolicy:
        """With the largest allowances that cost `target`. If costs are not known beforehand, they follow the loss."""
        selector = _selector(policy)

        def by(scale: float) -> CachePolicy:
            sizes = selector.results, selector.assistant
            results, assistant = (None if size is None else math.ceil(size * scale) for size in sizes)
            return replace(policy, selector=replace(selector, results=results, assistant=assistant))

        if judge.cost(policy) is None:
            return by(2 ** self._draw.gauss(min(max(excess, -2), 2), 0.3))
        target = max(target, judge.cost(by(_SCALES[0])) or 0.0)
        return by(_SCALES[bisect_right(_SCALES, target, 1, key=lambda scale: judge.cost(by(scale)) or 0.0) - 1])


def _is_new(policy: CachePolicy, progress: Progress) -> bool:
    """Two policies that cost just the same, and act at the same moments, make the same drops."""
    cost = progress.judge.cost(policy)
    moments = policy.trigger, policy.reposition
    return not any(
        other == policy or (score.cost == cost and (other.trigger, other.reposition) == moments)
        for other, score in progress.scores.items()
    )


def _selector(policy: CachePolicy) -> KeepReads:
    assert isinstance(policy.selector, KeepReads)
    return policy.selector


def _excess(loss: float, progress: Progress) -> float:
    """The logarithm of a loss over the one aimed at, which is just under the baseline's."""
    return math.log((loss + _LEAST_LOSS) / (0.98 * progress.baseline.loss + _LEAST_LOSS))


def _promise(progress: Progress) -> dict[CachePolicy, float]:
    """What each policy so far might cost if it were scaled to the loss aimed at."""
    scores = progress.scores
    costs = np.array([score.cost for score in scores.values()])
    excess = np.array([_excess(score.loss, progress) for score in scores.values()])
    slope = min(np.polyfit(excess, costs, 1)[0], 0) if np.ptp(excess) > 1e-6 else 0
    return dict(zip(scores, (costs - slope * excess).tolist(), strict=True))
