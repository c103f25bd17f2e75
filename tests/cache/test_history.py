import subprocess
import sys

import numpy as np
import pytest

from akvjax import History, InputError
from akvjax.cache.timeline import NEVER, Timeline
from tests.oracles import ListCache, history_of, random_steps

TEN = History().append(range(10))


@pytest.mark.parametrize("seed", range(40))
def test_random_operations_equal_the_list_model(seed):
    steps = random_steps(np.random.default_rng(seed), 90, longest=12)
    history, oracle = history_of(steps), ListCache(steps)
    timeline = Timeline(history)
    assert history.tokens.tolist() == oracle.tokens
    assert (history.active_tokens, history.next_position) == (len(oracle.active), oracle.next_position)
    assert history.peak_position == 1 + max(view[index] for index, view in enumerate(oracle.views))
    for index, view in enumerate(oracle.views):
        assert dict(zip(*timeline.seen_by(index), strict=True)) == view
    views = [*oracle.views, oracle.active]
    unseen = [next((at for at in range(index, 91) if index not in views[at]), NEVER) for index in range(90)]
    assert timeline.dropped_at(90).tolist() == unseen


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TEN.drop([]).repos().append([]), TEN),
        (TEN.drop([1]).drop([2, 3]), TEN.drop(range(1, 4))),
        (TEN.drop([1]).append([5]).drop([1]), TEN.drop([1]).append([5])),
        (TEN.drop([1]).repos().repos(), TEN.drop([1]).repos()),
        (TEN.drop([1]).repos().drop([4]).repos(), TEN.drop([4, 1]).repos()),
        (History().append([0, 1, 2]).append(np.arange(3, 10)), TEN),
    ],
)
def test_two_spellings_of_a_history_are_one_value(first, second):
    assert first == second
    assert hash(first) == hash(second)


def test_order_matters():
    assert TEN.append([5]).drop([1]) != TEN.drop([1]).append([5])
    assert TEN.drop([1]).repos().drop([2]) != TEN.drop([1, 2]).repos()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: TEN.drop([10]), "index 10 is outside the 10 tokens"),
        (lambda: TEN.drop(range(-1, 3)), "index -1"),
        (lambda: History([5, 6, 7]), "takes no arguments"),
        (lambda: TEN.drop([True]), "integers"),
        (lambda: TEN.append([1.5]), "integers"),
        (lambda: TEN.append("text"), "integers"),
        (lambda: TEN.append([[1, 2]]), "flat"),
        (lambda: TEN.append([-3]), "id -3"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(InputError, match=message):
        action()


@pytest.mark.parametrize(
    ("use", "unwanted"),
    [("History", ["jax"]), ("Engine, akvjax.ChatTemplate", ["fastapi", "pydantic", "starlette", "uvicorn", "torch"])],
)
def test_a_name_imports_only_what_it_needs(use, unwanted):
    code = f"import sys, akvjax; akvjax.{use}; print(set({unwanted}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("seed", range(20))
def test_a_token_has_moved_if_a_later_one_sees_it_at_another_position(seed):
    random = np.random.default_rng(seed)
    steps, start = random_steps(random, 90, longest=12), int(random.integers(1, 90))
    views = ListCache(steps).views
    moved = [
        any(view.get(at, was) != was for view in views[start:])
        for at, was in enumerate(map(views[start - 1].get, range(start)))
    ]
    assert Timeline(history_of(steps)).moved(start, 90).tolist() == moved
